import pytest
import torch
from torch import nn

from tests.training.authors import VALUES
from trainer.engine.selection import (
    BestAverage,
    BestValidation,
    Last,
    LaterAveraging,
    WeightAveraging,
    WeightSum,
)
from trainer.engine.valley import Valley


@pytest.mark.parametrize("case", VALUES["swad"], ids=lambda case: case["case"])
def test_valleys_are_the_authors(case):
    losses = case["validation_losses"]
    valley, stopped = Valley(tolerance=0.3), None
    for number, (segment, loss) in enumerate(zip(torch.eye(len(losses)), losses, strict=True)):
        valley.add(segment, loss)
        if valley.has_ended:
            stopped = number
            break
    members = range(case["first_segment"], case["last_segment"] + 1)
    assert stopped == case["stops_after_segment"]
    assert (valley.first, valley.last) == (members[0], members[-1])
    shares = [(number in members) / len(members) for number in range(len(losses))]
    assert valley.mean().tolist() == pytest.approx(shares)


def walk(make_selector, validations, validated=None):
    """Move a weight to 1, 2, 3... times its start, validate every second step, and select.

    The selector is made anew from its state after every step, as when a run resumes.
    """
    start = torch.randn(4, 3, 2, 2).contiguous(memory_format=torch.channels_last)
    weight = nn.Parameter(start.clone())
    selector = make_selector(WeightSum([weight]))
    for step in range(1, 2 * len(validations) + 1):
        weight.detach().copy_(step * start)
        selector.after_step()
        if step % 2 == 0:
            with selector.validating():
                if validated is not None:
                    validated.append((weight / start).mean().item())
            assert torch.equal(weight, step * start)
            selector.after_validation(*validations[step // 2 - 1])
        state, selector = selector.state(), make_selector(WeightSum([weight]))
        selector.restore(state)
    segments = selector.select()
    return segments, (weight / start).detach().flatten().tolist()


def test_swad_averages_every_step_of_the_valley():
    losses = [2, 0.5, 0.5, 0.6, 3]
    segments, factors = walk(lambda sums: WeightAveraging(sums, 0.3), [(x, 0) for x in losses])
    assert segments == (1, 3)
    assert factors == pytest.approx([sum(range(3, 9)) / 6] * 48)


def test_no_valley_gives_the_last_segment_and_a_warning(caplog):
    _, factors = walk(lambda sums: WeightAveraging(sums, 0.3), [(3, 0), (2, 0), (1, 0)])
    assert factors == pytest.approx([5.5] * 48)
    assert "no valley" in caplog.text


@pytest.mark.parametrize(
    ("losses", "segments", "steps"),
    [([9, 8, 7, 6, 5, 4], (2, 5), range(5, 13)), ([9, 8, 7, 1, 1, 1], (3, 5), range(7, 13))],
)
def test_the_later_part_is_averaged_unless_there_is_a_valley(caplog, losses, segments, steps):
    found, factors = walk(lambda sums: LaterAveraging(sums, 0.3, 2), [(x, 0) for x in losses])
    assert found == segments
    assert factors == pytest.approx([sum(steps) / len(steps)] * 48)
    assert not caplog.text


def test_erm_keeps_the_first_checkpoint_with_the_best_accuracy():
    segments, factors = walk(BestValidation, [(1, 0.2), (3, 0.9), (0, 0.9), (0, 0.5)])
    assert segments == (1, 1)
    assert factors == pytest.approx([4] * 48)


def test_the_last_weights_are_kept_whatever_their_score():
    segments, factors = walk(lambda _: Last(), [(1, 0.9), (3, 0.2)])
    assert segments == (1, 1)
    assert factors == pytest.approx([4] * 48)


@pytest.mark.parametrize(("best", "segments"), [(0, (0, 0)), (2, (1, 2))])
def test_the_running_mean_is_what_validates_and_its_best_is_kept(best, segments):
    validated, scores = [], [(0, segment == best) for segment in range(4)]
    found, factors = walk(lambda sums: BestAverage(sums, start=3), scores, validated)
    assert validated == pytest.approx([2, 4, (4 + 5 + 6) / 3, (4 + 5 + 6 + 7 + 8) / 5])
    assert found == segments
    assert factors == pytest.approx([validated[best]] * 48)
