"""Everything that exists for sb3-contrib's scripts and files. A model that uses none of them needs nothing from here.

The policy inherits sb3-contrib's methods from `methods`. The algorithm calls `models` when it is built and before it learns.
"""
