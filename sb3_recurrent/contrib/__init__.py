"""Everything that exists for sb3-contrib's scripts and files.

The policy inherits sb3-contrib's methods from `methods`, and answers for any override of them through `adapter`. The
algorithm calls `models` before it learns. Loading uses `zips` and `names`.
"""
