"""Runs many requests at once, in steps that they share.

requests    what a caller asks for, its status, and the queue that carries its results
answer      the caller's side of that queue
scheduler   a function from the open requests to the next step
admission   the scheduler's first half: which requests get pages, and which are preempted
execution   runs a step, and repeats it while nothing changes
loop        the thread that calls those two in turn, and what happens when it fails

Only `loop` has a thread, and only `execution` runs the model.
"""
