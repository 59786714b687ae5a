"""What this machine can do at best: multiply-adds, and reads from the cache and from memory."""

from benchmarks.timing import describe_machine, parser
from graphkiln.targets.cpu.tools.roofline import cache_bandwidth, memory_bandwidth, peak_flops

if __name__ == "__main__":
    count = parser(__doc__).parse_args().threads
    print(describe_machine(count))
    print(f"{peak_flops(count) / 1e9:.0f} GFLOP/s")
    print(f"{cache_bandwidth(count) / 1e9:.0f} GB/s from the cache")
    print(f"{memory_bandwidth(count) / 1e9:.0f} GB/s from memory")
