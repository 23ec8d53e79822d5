"""Execution of runs in this process, in local workers or on SLURM, and estimates of its cost."""
