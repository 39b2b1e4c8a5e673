"""Everything that exists for sb3-contrib's scripts and files.

Scripts come in through two mixins: the policy's `ContribMethods`, and the algorithm's `ContribModel`. Besides these, loading
uses `zips` and `names`, and the buffer's `get` uses `buffers`.
"""
