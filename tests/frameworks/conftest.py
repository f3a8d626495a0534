import importlib.util

# These import PyTorch as they are collected.
collect_ignore_glob = [] if importlib.util.find_spec("torch") else ["test_torch_*.py"]
