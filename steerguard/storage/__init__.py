"""Files on disk: safe reads, atomic writes, the store of finished work, and run folders."""
