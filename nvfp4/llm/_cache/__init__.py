"""The cache: what the layers keep of each sequence, such as attention's keys and values. It knows no family.

spec      what a layer declares that it keeps
layout    where each layer's part lies in a sequence's pages
pool      pages of memory, with their reference counts
prefix    pages and snapshots that later prompts can reuse, and the order in which they are evicted
manager   gives each sequence its pages, from those two. It is all that the scheduler sees
"""
