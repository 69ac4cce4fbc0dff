"""Random sequences of calls over several live tensors and a module, beside a dense model of each.

Values are small integers and stay so, which makes every comparison exact.
"""

import copy
from dataclasses import dataclass

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from torch.optim.swa_utils import AveragedModel

import oracle
import torch_sparse_ext as tse
from calls import as_leaf, convert, gradient_as_dense
from interruptions import KINDS_OF_FAILURE, failing
from layers import reloaded
from oracle import BLOCKED, COMPRESSED, COO, CSR, dense_of, stored_in
from strategies import KINDS, Case, random_values

SHAPES = [(4, 6), (6, 4), (2, 2, 6), (2, 6, 2), (1, 4, 6), (2, 12)]
WEIGHT = (4, 6)

places = st.integers(0, 99)
seeds = st.integers(0, 99)
kinds = st.sampled_from(KINDS)
# No failure, or its kind and how far the call gets.
failures = st.none() | st.tuples(st.sampled_from(KINDS_OF_FAILURE), st.floats(0, 1))


def built(kind, shape, seed, density=0.4):
    layout, ragged = kind
    blocksize = (2, 2) if layout in BLOCKED else None
    return Case(layout, tuple(shape), (), blocksize, ragged, seed=seed, density=density).build()


def memory_of(tensor):
    return tensor.untyped_storage().data_ptr()


@dataclass
class Live:
    sparse: object
    dense: torch.Tensor

    @property
    def is_ragged(self):
        return isinstance(self.sparse, tse.RaggedSparse)

    def shares(self, values):
        return memory_of(oracle.values_of(self.sparse)) == memory_of(values)


def finishes(change, thing, failure):
    """Whether `change(thing)` returns. A run on a copy first shows how many steps it has."""
    if failure is None:
        change(thing)
        return True
    kind, share = failure
    rehearsal = copy.deepcopy(thing)
    with failing(kind, None) as whole:
        change(rehearsal)
    with failing(kind, int(share * whole.steps)) as run:
        change(thing)
    return not run.has_failed


class Machine(RuleBasedStateMachine):
    @initialize(kind=kinds, layout=st.sampled_from(COMPRESSED), seed=seeds)
    def start(self, kind, layout, seed):
        self.live, self.aliases = [], []  # The second have a gradient.
        self.make(kind, WEIGHT, seed)
        self.layer = tse.nn.SparseLinear(built((layout, True), WEIGHT, seed + 1))
        self.weight = dense_of(self.layer.weight().detach())
        self.start_training()

    def start_training(self):
        """No call is ever given this optimizer or this average, which here is a sum."""
        self.optimizer = torch.optim.SGD(self.layer.parameters(), lr=1, momentum=1)
        self.momentum, self.pattern_of_momentum = torch.zeros(WEIGHT).double(), None
        self.average = AveragedModel(self.layer, avg_fn=lambda total, new, _: total + new)
        self.total, self.has_averaged = self.weight.clone(), False

    def pattern(self):
        r = self.layer.weight()
        return r.layout, r.compressed_indices.tolist(), r.plain_indices.tolist()

    def pick(self, place):
        return self.live[place % len(self.live)]

    def keep(self, sparse, dense):
        self.live = [*self.live[-5:], Live(sparse, dense.clone())]

    def follow(self, values, change):
        """Whatever has the memory of `values` is a view, and changed with them."""
        for each in self.live + self.aliases:
            if each.shares(values):
                each.dense = change(each.dense)
        if memory_of(self.layer.weight.values) == memory_of(values):
            self.weight = change(self.weight)

    @rule(kind=kinds, shape=st.sampled_from(SHAPES), seed=seeds)
    def make(self, kind, shape, seed):
        s = built(kind, shape, seed)
        self.keep(s, dense_of(s))

    @rule(place=places, kind=kinds, through_dense=st.booleans())
    def convert(self, place, kind, through_dense):
        source, (layout, ragged) = self.pick(place), kind
        x = source.dense if through_dense else source.sparse
        self.keep(convert(x, layout, 2 if layout in BLOCKED else None, ragged), source.dense)

    @rule(place=places, shape=st.sampled_from(SHAPES))
    def reshape(self, place, shape):
        source = self.pick(place)
        self.keep(tse.reshape(source.sparse, shape), source.dense.reshape(shape))

    @rule(place=places, is_view=st.booleans())
    def transpose(self, place, is_view):
        source = self.pick(place)
        s = source.sparse
        self.keep(
            s.mT if is_view and source.is_ragged else tse.transpose(s, -1, -2), source.dense.mT
        )

    @rule(place=places, index=st.sampled_from([0, 1]), iterates=st.booleans())
    def stack_and_take(self, place, index, iterates):
        source = self.pick(place)
        batch = tse.stack([source.sparse, source.sparse])
        self.keep(list(batch)[index] if iterates else batch[index], source.dense)

    @rule(place=places, how=st.sampled_from(["clone", "detach", "reload", "negate", "scipy"]))
    def duplicate(self, place, how):
        source = self.pick(place)
        s = source.sparse
        if how == "negate" and source.is_ragged:
            self.keep(s.with_values(-s.values), -source.dense)
        elif how == "scipy":
            tse.to_scipy(s).eliminate_zeros()
        elif source.is_ragged:
            self.keep(
                reloaded(s) if how == "reload" else getattr(s, how.replace("negate", "clone"))(),
                source.dense,
            )

    @rule(place=places, other=places, name=st.sampled_from(["add", "mul", "matmul", "cat"]))
    def combine(self, place, other, name):
        """Only signs are kept, so that the numbers stay small."""
        first, second = self.pick(place), self.pick(other)
        columns = first.dense.shape[-1]
        a, b = first.sparse, tse.reshape(second.sparse, first.dense.shape)
        twin = second.dense.reshape(first.dense.shape)
        if name == "matmul":
            result = tse.matmul(tse.matmul(a, tse.transpose(b, -1, -2)), a)
            dense = first.dense @ twin.mT @ first.dense
        elif name == "cat":
            index = torch.arange(0, 2 * columns, 2)
            result = tse.index_select(tse.cat([a, b], -1), -1, index)
            dense = torch.cat([first.dense, twin], -1)[..., index]
        else:
            result, dense = getattr(tse, name)(a, b), getattr(torch, name)(first.dense, twin)
        oracle.assert_means(result, dense)
        self.keep(tse.to_ragged(result, CSR).sign(), dense.sign())

    @rule(place=places, how=st.sampled_from(["tril", "reverse", "negate", "whole", "filter"]))
    def select(self, place, how):
        source = self.pick(place)
        s, dense = source.sparse, source.dense
        oracle.assert_same(tse.sum(s, -2), dense.sum(-2))
        oracle.assert_same(tse.amax(s, -1), dense.amax(-1))
        if how == "tril":
            self.keep(tse.tril(s), dense.tril())
        elif how == "reverse":
            self.keep(tse.index_select(s, -2, torch.arange(s.shape[-2]).flip(0)), dense.flip(-2))
        elif how == "negate":
            self.keep(tse.mul(s, -torch.ones(s.shape[-1])), -dense)
        elif source.is_ragged:
            keep = torch.ones(len(s.values), dtype=torch.bool)
            self.keep(s[..., :] if how == "whole" else s.filter(keep), dense)

    @rule(place=places)
    def negate_values_in_place(self, place):
        values = oracle.values_of(self.pick(place).sparse)
        torch.empty(0, dtype=values.dtype).set_(values.untyped_storage()).neg_()
        self.follow(values, torch.neg)

    @rule(place=places, seed=seeds, empties=st.booleans())
    def change_a_torch_tensor_in_place(self, place, seed, empties):
        target = self.pick(place)
        s = target.sparse
        if target.is_ragged or not (s.layout == COO or (s.layout == CSR and s.dim() == 2)):
            return
        other = built((s.layout, False), s.shape, seed)
        target.dense = target.dense * 0 if empties else target.dense + dense_of(other)
        s.zero_() if empties else s.add_(other)

    @rule(place=places, seed=seeds, through_data=st.booleans())
    def rewrite_indices_in_place(self, place, seed, through_data):
        """Of a copy that has been multiplied, so that its owner has something to forget."""
        source = self.pick(place)
        r = tse.to_ragged(source.sparse, CSR).clone()
        for step in range(2):
            self.keep(r, dense_of(r))
            self.multiply(len(self.live) - 1, seed, True)
            self.live.pop()
            if step == 0:
                moved = tse.to_ragged(stored_in(r).roll(1, -1), CSR).plain_indices
                (r.plain_indices.data if through_data else r.plain_indices).copy_(moved)
        self.keep(r, dense_of(r))

    @rule(place=places, seed=seeds, shares_operand=st.booleans())
    def multiply(self, place, seed, shares_operand):
        source = self.pick(place)
        torch.manual_seed(seed)
        *batch, rows, columns = source.dense.shape
        batch = () if shares_operand else batch
        x, y = (
            random_values((*batch, n, 3), torch.float64, exact=True).requires_grad_()
            for n in (rows, columns)
        )
        s, leaf = as_leaf(source.sparse)
        dense, stored = source.dense.clone().requires_grad_(), stored_in(source.sparse)
        ours = (
            tse.matmul(s, y) * x,
            tse.matmul(x.mT, s).square(),
            tse.to_dense(tse.masked_matmul(x, y.mT, s)),
        )
        theirs = (dense @ y) * x, (x.mT @ dense).square(), (x @ y.mT) * stored
        grads, expected = (
            torch.autograd.grad(sum(out.sum() for out in outputs), (first, x, y))
            for outputs, first in ((ours, leaf), (theirs, dense))
        )
        torch.testing.assert_close((ours, grads[1:]), (theirs, expected[1:]), rtol=0, atol=0)
        oracle.assert_same(gradient_as_dense(s, grads[0]), expected[0] * stored)

    @rule(seed=seeds)
    def train(self, seed):
        torch.manual_seed(seed)
        x = random_values((3, 6), torch.float64, exact=True).requires_grad_()
        grad = random_values((3, 4), torch.float64, exact=True)
        self.layer.zero_grad()
        self.layer(x).backward(grad)
        oracle.assert_same(x.grad, grad @ self.weight)
        if self.pattern_of_momentum not in (None, self.pattern()):
            with pytest.raises(RuntimeError, match="make a new optimizer"):
                self.optimizer.step()
            self.optimizer.state.clear()
            self.momentum = torch.zeros_like(self.momentum)
        self.optimizer.step()
        self.pattern_of_momentum = self.pattern()
        self.momentum = self.momentum + grad.mT @ x.detach() * stored_in(self.layer.weight())
        self.weight = self.weight - self.momentum
        self.reread_views_of_the_layer()

    @rule()
    def update_the_average(self):
        self.average.update_parameters(self.layer)
        kept = self.total * stored_in(self.layer.weight()) if self.has_averaged else 0
        self.total, self.has_averaged = kept + self.weight, True

    @rule(seed=seeds, failure=failures)
    def set_pattern(self, seed, failure):
        torch.manual_seed(seed)
        mask, before = torch.rand(WEIGHT) < 0.4, self.pattern()
        old_values = memory_of(self.layer.weight.values), self.layer.weight.values._version
        has_finished = finishes(lambda layer: layer.set_pattern(mask), self.layer, failure)
        new_values = memory_of(self.layer.weight.values), self.layer.weight.values._version
        if not has_finished and new_values == old_values:
            assert self.pattern() == before
            return
        self.weight, self.momentum = self.weight * mask, self.momentum * mask
        self.total = self.total * mask if self.has_averaged else self.total
        if self.pattern_of_momentum is not None:
            self.pattern_of_momentum = self.pattern() if self.pattern_of_momentum == before else ()

    @rule(how=st.sampled_from(["multiply", "data", "cast"]))
    def treat_the_weight_as_a_tensor(self, how):
        weight = self.layer.weight
        if how == "cast":
            assert weight.half().dtype == torch.half
            return
        with torch.no_grad():
            target = weight.data if how == "data" else weight
            target *= -1
        self.follow(weight.values, torch.neg)

    def reread_views_of_the_layer(self):
        """Each must hold the same numbers as the layer."""
        for each in self.live + self.aliases:
            if each.shares(self.layer.weight.values):
                each.dense = dense_of(each.sparse.detach())
                oracle.assert_same(each.dense.flatten().sort()[0], self.weight.flatten().sort()[0])

    @rule(how=st.sampled_from(["itself", "detach", "whole", "transpose", "reshape", "plus"]))
    def take_the_weight(self, how):
        r = self.layer.weight()
        ways = {
            "itself": lambda x: x,
            "detach": lambda x: x.detach(),
            "whole": lambda x: x[:],
            "transpose": lambda x: x.mT,
            "reshape": lambda x: x.reshape(2, 12),
            "plus": lambda x: +x,
        }
        alias = Live(ways[how](r), ways[how](self.weight).clone())
        self.aliases = [*self.aliases[-3:], alias]
        self.keep(alias.sparse.detach(), alias.dense)

    @precondition(lambda self: any(each.dense.shape == WEIGHT for each in self.live))
    @rule(
        place=places,
        layout=st.sampled_from(COMPRESSED),
        assign=st.booleans(),
        inference=st.booleans(),
        failure=failures,
    )
    def load(self, place, layout, assign, inference, failure):
        fitting = [each for each in self.live if each.dense.shape == WEIGHT]
        source = fitting[place % len(fitting)]
        r = tse.to_ragged(source.sparse, layout, 2 if layout in BLOCKED else None)
        state = tse.nn.SparseLinear(r).state_dict()
        values = self.layer.weight.values
        with torch.inference_mode(inference and not assign):
            has_finished = finishes(
                lambda layer: layer.load_state_dict(state, assign=assign),
                self.layer,
                None if inference else failure,
            )
        if has_finished or not torch.equal(dense_of(self.layer.weight().detach()), self.weight):
            self.weight = source.dense.clone()
        if self.layer.weight.values is not values:
            self.start_training()
        self.reread_views_of_the_layer()

    @rule(how=st.sampled_from([copy.deepcopy, reloaded, lambda layer: layer.float().double()]))
    def replace_the_layer(self, how):
        self.layer = how(self.layer)
        self.start_training()

    @invariant()
    def each_equals_its_model(self):
        for each in self.live:
            oracle.assert_means(each.sparse, each.dense)
            oracle.assert_same(tse.to_dense(each.sparse), each.dense)
        for each in self.aliases:
            oracle.assert_same(each.sparse.to_dense().detach(), each.dense)
        for module, dense in ((self.layer, self.weight), (self.average, self.total)):
            oracle.assert_same(module(torch.eye(6).double()).detach(), dense.mT)
        if self.pattern_of_momentum == self.pattern():
            state = self.optimizer.state[self.layer.weight.values]["momentum_buffer"]
            oracle.assert_same(self.layer.weight().with_values(state).to_dense(), self.momentum)


def test_random_sequences(device):
    examples = max(settings().max_examples // 3, 10)
    run_state_machine_as_test(
        Machine, settings=settings(max_examples=examples, stateful_step_count=30)
    )
