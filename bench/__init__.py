"""Speed and memory benchmarks, and the demo. `python -m bench --help` lists them."""
