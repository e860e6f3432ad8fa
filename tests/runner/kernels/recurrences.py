"""Random steps for the recurrent kernels, and how their results compare with the reference's."""

from dataclasses import replace
from itertools import accumulate, chain
from unittest.mock import patch

import torch

from runner.kernels.cuda import recurrence_kernel
from runner.kernels.recurrent import NO_SLOT, ReferenceRecurrences, StateBatch
from runner.kernels.states import ConvolutionShape, ScanShape
from runner.model.kernel_checks import recurrence_fault
from runner.model.paged.layers import RecurrentLayer

SHAPES = {
    "four taps with SiLU": ConvolutionShape(530, 4),
    "three taps with a bias": ConvolutionShape(21, 3),
    "delta rule": ScanShape(4, 2, 16, 12, 1, True),
    "delta rule with a decay for each key": ScanShape(2, 2, 10, 7, 10, True),
    "state space": ScanShape(3, 1, 20, 5, 1, False),
    "a state in several parts": ScanShape(1, 1, 128, 40, 1, True),
}
CASES = list(SHAPES)
SCANS = [name for name, shape in SHAPES.items() if isinstance(shape, ScanShape)]
FULL_SIZE = {
    "Qwen3.5": ScanShape(32, 16, 128, 128, 1, True),
    "Kimi Linear": ScanShape(32, 32, 128, 128, 128, True),
    "Nemotron-H": ScanShape(128, 8, 128, 64, 1, False),
    "Falcon-H1": ScanShape(32, 2, 256, 128, 1, False),
}
SLOTS = 12  # only states 0 and 1 start with numbers


def prompt(source, width, **targets):
    """A sequence's source, and its tokens' targets: `at5=2` puts the state after five tokens in state 2."""
    return source, [targets.get(f"at{count}", NO_SLOT) for count in range(1, width + 1)]


MIXED = (
    prompt(NO_SLOT, 5, at2=4, at5=5),
    prompt(0, 1, at1=6),
    prompt(0, 2, at2=7),
    prompt(NO_SLOT, 1),
    prompt(1, 7, at7=2),
)
# Two of these share a chunk with a decode, and states are saved inside chunks, at their edges and in a row.
PROMPTS = (
    prompt(0, 1, at1=2),
    prompt(NO_SLOT, 9, at9=3),
    prompt(1, 75, at16=4, at22=5, at23=6, at75=7),
    prompt(0, 8, at8=8),
)


def batch_of(sequences, device="cpu", empty=0, padding=0):
    """With that many empty sequences and padding tokens at the end, as in a CUDA graph."""
    sources, targets = zip(*sequences, *[(NO_SLOT, [])] * empty, strict=True)
    tables = ([0, *accumulate(map(len, targets))], sources, [*chain(*targets), *[NO_SLOT] * padding])
    longest = max(map(len, targets)) + padding
    return StateBatch(*(torch.tensor(table, dtype=torch.int32, device=device) for table in tables), longest)


class Layer:
    """One layer's states, and the same random inputs for its steps whatever the kernels."""

    def __init__(self, kernels, name, dtype=torch.float32, device="cpu", rounding=None):
        self.kernels, self.shape = kernels or recurrence_kernel(), (SHAPES | FULL_SIZE)[name]
        self.dtype, self.device, self.rounding = dtype, device, rounding or dtype
        self.memory = torch.full(self.shape.memory(SLOTS), torch.nan, device=device)
        torch.manual_seed(0)
        for state in (0, 1):
            self.shape.write(self.memory, state, torch.randn(self.shape.state).to(device))

    def states(self, ids=range(SLOTS)):
        return torch.stack([self.shape.read(self.memory, state) for state in ids]).cpu()

    def step(self, sequences, seed=1, empty=0, padding=0, change=lambda inputs: None):
        """The real tokens' output. Padding holds NaN. `change` may alter the inputs, by name."""
        batch, shape = batch_of(sequences, self.device, empty, padding), self.shape
        tokens = len(batch.targets) - padding
        torch.manual_seed(seed)
        if isinstance(shape, ConvolutionShape):
            weight, bias = self._cast(torch.randn(shape.channels, shape.taps + 1)).split(shape.taps, dim=1)
            rows = {"x": torch.randn(tokens, shape.channels)}
            fixed = {"weight": weight, "bias": bias[:, 0].clone(), "activate": False}
            if shape.taps == 4:
                fixed |= {"bias": None, "activate": True}
            run = self.kernels.convolve
        else:
            rows = {
                "query": torch.randn(tokens, shape.key_heads, shape.key_dim),
                "key": torch.randn(tokens, shape.key_heads, shape.key_dim),
                "value": torch.randn(tokens, shape.heads, shape.value_dim),
                "log_decay": -(torch.randn(tokens, shape.heads, shape.decay_dim) / 2).pow(4),
            }
            if shape.is_delta_rule:
                rows["beta"] = torch.rand(tokens, shape.heads)
            fixed, run = {} if shape.is_delta_rule else {"beta": None}, self.kernels.scan
        change(rows)
        rows = {name: self._in_wider_rows(values, padding) for name, values in rows.items()}
        if "value" in rows:
            rows["value"] = rows["value"].transpose(0, 1).contiguous().transpose(0, 1)
        output = run(**rows, **fixed, states=self.memory, batch=batch)
        assert output.dtype == self.dtype
        return output[:tokens].float().cpu()

    def _cast(self, values):
        return values.to(self.rounding).to(self.device, self.dtype)

    def _in_wider_rows(self, values, padding):
        wider = torch.full((len(values) + padding, 2, *values.shape[1:]), torch.nan)
        wider[: len(values), 1] = values
        return self._cast(wider)[:, 1]


def assert_near(actual, expected, tolerance):
    """Each token or state is within `tolerance` of its own size. Unwritten states must be NaN in both."""
    assert actual.isnan().equal(expected.isnan())
    errors = (actual - expected).nan_to_num().flatten(1).norm(dim=1)
    assert (errors <= tolerance * expected.nan_to_num().flatten(1).norm(dim=1)).all(), errors.max()


def assert_matches_reference(name, dtype=torch.float32, device="cpu", kernels=None):
    """Short sequences, whose arithmetic is float32 everywhere."""
    layer, reference = (
        Layer(kernels, name, dtype, device),
        Layer(ReferenceRecurrences(), name, rounding=dtype),
    )
    tolerance = max(2e-5, 2 * torch.finfo(dtype).eps)
    torch.testing.assert_close(layer.step(MIXED), reference.step(MIXED), atol=tolerance, rtol=tolerance)
    torch.testing.assert_close(layer.states(), reference.states(), atol=2e-5, rtol=2e-5, equal_nan=True)


def _make_hard(inputs):
    """Keys that are nearly alike and overwrite each other, hardly any decay but for two total ones."""
    inputs["key"] = inputs["key"][:1] + inputs["key"] / 20
    inputs["log_decay"] /= 100
    inputs["log_decay"][40], inputs["log_decay"][70] = -200, -torch.inf
    if "beta" in inputs:
        inputs["beta"] = 1 - inputs["beta"] / 10


def assert_prompts_match_reference(name, dtype=torch.float32, device="cpu", kernels=None):
    """With ordinary inputs and hard ones. The second step goes on from a pending update."""
    layer, reference = (
        Layer(kernels, name, dtype, device),
        Layer(ReferenceRecurrences(), name, rounding=dtype),
    )
    # In half precision, the tensor cores may cost no more than a last bit of bfloat16.
    tolerance = 2e-5 if dtype == torch.float32 else torch.finfo(torch.bfloat16).eps
    for step in (
        {"sequences": PROMPTS},
        {"sequences": [prompt(2, 80, at39=9, at80=10)], "change": _make_hard},
    ):
        assert_near(layer.step(**step), reference.step(**step), tolerance)
        assert_near(layer.states(), reference.states(), tolerance)


def assert_a_stream_stays_in_its_slot(name, device="cpu", kernels=None):
    """Each step is first run with wrong inputs, as in a pass that fails. Its source must survive both."""
    layer, moving = Layer(kernels, name, device=device), Layer(ReferenceRecurrences(), name)
    for turn, (source, target) in enumerate([(1, 1 + SLOTS), (1 + SLOTS, 1), (1, 1 + SLOTS)], start=1):
        layer.step(
            [(source, [target])], change=lambda inputs: [it.fill_(torch.nan) for it in inputs.values()]
        )
        assert_near(layer.step([(source, [target])], turn), moving.step([(turn, [turn + 1])], turn), 1e-5)
        assert_near(layer.states([source, target]), moving.states([turn, turn + 1]), 1e-5)
    for source, twin in ((1, 3), (1 + SLOTS, 4)):  # and either of its states can be left for a new slot
        assert_near(layer.step([prompt(source, 9, at9=7)]), moving.step([prompt(twin, 9, at9=7)]), 2e-5)


def assert_padding_changes_nothing(name, device="cpu", kernels=None):
    sequences = (*PROMPTS[:2], prompt(1, 12, at12=4))
    plain = Layer(kernels, name, device=device)
    expected = plain.step(sequences)
    for empty, padding in ((0, 5), (3, 20)):
        padded = Layer(kernels, name, device=device)
        torch.testing.assert_close(padded.step(sequences, empty=empty, padding=padding), expected)
        padded.step((), empty=2, padding=9)
        torch.testing.assert_close(padded.states(), plain.states(), equal_nan=True)


def assert_a_neighbours_nan_stays_its_own(name, device="cpu", kernels=None):
    def poison(inputs):
        for values in inputs.values():
            values[12] = torch.nan

    sequences = (prompt(0, 9, at9=2), prompt(0, 8, at8=3), prompt(1, 10, at10=4))
    clean, poisoned = Layer(kernels, name, device=device), Layer(kernels, name, device=device)
    expected, output = clean.step(sequences), poisoned.step(sequences, change=poison)
    assert output[12].isnan().all()
    assert torch.cat([output[:9], output[17:]]).equal(torch.cat([expected[:9], expected[17:]]))
    assert poisoned.states([2, 4]).equal(clean.states([2, 4]))


def load_time_fault(name, broken_program=None):
    """What the check at load says of the Triton kernels, if that program is never launched."""
    from runner.kernels.cuda import recurrent

    def launch(program, *args, own=recurrent._launch, **options):
        if program.fn.__name__ != broken_program:
            own(program, *args, **options)

    with patch.object(recurrent, "_launch", launch):
        layer = RecurrentLayer(SHAPES[name], torch.float16, torch.device("cpu"))
        return recurrence_fault(recurrence_kernel(), layer)


def launch_full_size(name, dtype):
    """In steps of several shapes, and with caches of several sizes."""
    shape, kernels = FULL_SIZE[name], recurrence_kernel()
    for widths, slots in (([1], 1), ([1] * 16, 16), ([33, 1], 3), ([16], 2)):
        batch = batch_of([(0, [1] * width) for width in widths])
        batch = replace(batch, sources=batch.sources.repeat(2)[len(widths) :])  # not aligned
        sizes = [shape.key_heads * shape.key_dim] * 2 + [shape.heads * shape.value_dim]
        x = torch.zeros(sum(widths), sum(sizes), dtype=dtype)
        kernels.convolve(
            x, x.new_zeros(sum(sizes), 4), None, torch.zeros(2, 3, sum(sizes)), batch, activate=True
        )
        query, key, value = x.split(sizes, dim=1)
        query, key = (each.unflatten(1, (-1, shape.key_dim)) for each in (query, key))
        value = value.unflatten(1, (-1, shape.value_dim))
        log_decay, beta = torch.zeros(len(x), shape.heads, shape.decay_dim), torch.zeros(len(x), shape.heads)
        if not shape.is_delta_rule:
            value, beta = value.float(), None
        kernels.scan(query, key, value, log_decay, beta, torch.empty(shape.memory(slots)), batch)
