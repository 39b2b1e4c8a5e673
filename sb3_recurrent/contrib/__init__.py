"""Everything that exists for sb3-contrib's scripts and files. It has two entrances.

Scripts come in through `mixins`, of which the model, the policy and the buffer each derive from one. Loading uses `zips`.
"""
