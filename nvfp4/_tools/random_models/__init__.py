"""Language models with random weights, so that checks and benchmarks need no download.

configs        the configs of published models, and small configs with random sizes
model          random weights for any config, and the program that runs them
table          a random table of n-grams, in temporary files
predictable    weights with which each id is followed by the next, so that drafts can be right
"""
