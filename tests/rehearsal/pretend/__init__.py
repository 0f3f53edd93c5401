"""A pretended GPU: tensors that say `cuda`, compute on the CPU, and keep CUDA's rules.

It shows that tensors are where they should be, and that the host does not wait for them. It is no
GPU run: streams do nothing, the kernels and autocast's lists of operators are the CPU's, and it
tells nothing of cuDNN, Inductor, memory or speed.

Where C++ picks a device it picks the CPU, so `host.type_as(other)` and `host.to(other)` are wrongly
refused: name `other.device`. For the same reason a backward pass may mix devices unnoticed.
"""
