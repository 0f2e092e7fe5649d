"""Graph in, native program out. `pipeline.py` lists the passes in order."""
