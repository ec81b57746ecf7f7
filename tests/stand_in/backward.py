"""The backward pass. torch's engine needs the driver's streams, so its graph's nodes are called from here."""

from collections import defaultdict
from graphlib import TopologicalSorter
from itertools import compress

import torch


def _consumers_first(root):
    consumers, unseen = {root: []}, [root]
    while unseen:
        node = unseen.pop()
        for producer, _ in node.next_functions:
            if producer is not None:
                if producer not in consumers:
                    unseen.append(producer)
                consumers.setdefault(producer, []).append(node)
    return TopologicalSorter(consumers).static_order()


@torch.no_grad()
def backward(loss, inputs=None):
    """Add to the gradients of `inputs`, by default of every leaf."""
    wanted = None if inputs is None else {id(leaf) for leaf in inputs}
    arrived = defaultdict(dict)
    arrived[loss.grad_fn][loss.output_nr] = torch.ones_like(loss)
    for node in _consumers_first(loss.grad_fn):
        if not (gradients := arrived.pop(node, None)):
            continue
        if hasattr(node, "variable"):
            if wanted is None or id(node.variable) in wanted:
                _accumulate(node.variable, gradients[0])
            continue
        for (producer, slot), result in _passed_on(node, gradients):
            if producer is not None and result is not None:
                expected, sums = producer._input_metadata[slot], arrived[producer]
                result = result.sum_to_size(expected.shape).to(expected.dtype)
                sums[slot] = sums[slot] + result if slot in sums else result


def _passed_on(node, gradients):
    """Each of a node's edges, with its gradient."""
    is_python = isinstance(node, torch.autograd.function.BackwardCFunction)
    results = (node.apply if is_python else node)(*map(gradients.get, range(len(node._input_metadata))))
    results = results if isinstance(results, tuple) else (results,)
    if not is_python:
        return zip(node.next_functions, results, strict=True)
    # It also answers for the arguments that are not tensors, which have no edge.
    edges = [edge for edge in node.next_functions if edge[0] is not None]
    return zip(edges, compress(results, node.needs_input_grad), strict=True)


def _accumulate(leaf, gradient):
    """As the engine does, it takes a first gradient without a copy if that has the leaf's layout."""
    if leaf.grad is not None:
        leaf.grad += gradient
    elif gradient.stride() == leaf.stride():
        leaf.grad = type(gradient)(gradient.held.clone())  # Its own memory, as another leaf may get the same one.
    else:
        leaf.grad = torch.empty_like(leaf).copy_(gradient)
