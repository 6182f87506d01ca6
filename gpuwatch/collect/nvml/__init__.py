"""Reads NVML from a child process, since any of its calls can hang forever or crash.

In the agent: supervisor, prober, quarantine, inventory, child, release and problems. The other modules run in the
child, from worker down, and import only pynvml, the standard library and each other so that the child stays small.
"""
