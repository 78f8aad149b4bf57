"""Two policies on the same sixteen TCP flows."""

from flowloom import fat_tree, load_policy, permutation, simulate

network = fat_tree(k=4)
for name in ("ecmp", "ferl-lb"):
    result = simulate(network, permutation(network, seed=1), load_policy(name))
    print(name, result.throughput_mbps)
