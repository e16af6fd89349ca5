"""Measures agnoload against its peers: `python -m benchmarks --help`.

A *race* runs several contenders on one workload, in turns. A *probe* measures agnoload alone.
A *figure* reads either, and holds the number against a target.
"""
