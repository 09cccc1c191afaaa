"""The cache: what the layers keep of each sequence, such as attention's keys and values. It knows no family.

spec      what a layer declares that it keeps
layout    where each layer's part lies in a sequence's pages
pool      pages of memory, with their reference counts
prefix    pages and snapshots that later prompts can reuse, and the order in which they are evicted
host      the store in the host's memory, for what has been evicted from a GPU
resume    the points of a prompt that a later one can start from, and which of them are worth keeping
manager   gives each sequence its pages, from all of those. It is all that the scheduler sees
"""
