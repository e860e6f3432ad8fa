"""Loads a model on several ranks: rank 0 gets a `ServedModel`, and the others follow it."""

import gc
import logging
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from runner.checkpoint.contents import open_checkpoint
from runner.checkpoint.pretrained import quiet_libraries
from runner.errors import EngineError, ModelLoadError, RunnerError, summary
from runner.model.interface import ServedModel
from runner.model.local import load_planned, with_draft
from runner.model.parallel.agreement import Agreement
from runner.model.parallel.executor import ParallelExecutor, follow
from runner.model.parallel.launch import Seat, child_ranks, torchrun_link, torchrun_seat
from runner.model.parallel.link import Link
from runner.model.parallel.placement import plan_first_rank, plan_shard, rank_options
from runner.model.parallel.shards import take_shard
from runner.model.resources import size_text
from runner.options import LoadOptions
from runner.status import ModelInfo

logger = logging.getLogger(__name__)


class _Holdings(NamedTuple):
    """What one rank has loaded."""

    device: str
    weight_bytes: int
    cache_bytes: int


def load_on_ranks(model: str | Path, options: LoadOptions) -> ServedModel | None:
    """None, with the reason in the log, if the model must be loaded without them."""
    size = options.tensor_parallel_size
    seat = torchrun_seat()
    if seat and seat.rank:
        raise ModelLoadError(f"only rank 0 opens a pipeline; call runner.run_rank on rank {seat.rank}")
    try:
        with ExitStack() as stack:
            link = stack.enter_context(closing(torchrun_link(seat))) if seat else None
            return _lead(model, options, seat or Seat.on_one_machine(0, size), link, stack)
    except Exception as error:
        logger.debug("The ranks did not start", exc_info=True)
        logger.warning("Serving without TENSOR_PARALLEL_SIZE=%d: %s", size, _reason(error))
    _free_memory()
    return None


def run_rank(model: str | Path, **options: Any) -> None:
    """Under torchrun, on every rank but 0: compute a shard of rank 0's pipeline, until it closes.

    `options` are those of `LLMPipeline`. It also returns if rank 0 goes on without the others.
    Raises EngineError if a rank is lost.
    """
    settings = LoadOptions(**options)
    seat = torchrun_seat()
    if seat is None or seat.rank == 0:
        raise ModelLoadError("run_rank is for the processes that torchrun starts beside rank 0")
    link = torchrun_link(seat)
    # Rank 0's machine may vanish without closing its connections.
    link.heartbeat.longest_silence = settings.step_timeout_seconds + 60
    try:
        serve_shard(model, settings, seat, link)
    except ModelLoadError as error:
        logger.warning("Rank %d is not used: %s", seat.rank, error)
    finally:
        _free_memory()


def serve_shard(model: str | Path, options: LoadOptions, seat: Seat, link: Link) -> None:
    """Raises ModelLoadError if the ranks do not start, and EngineError if one is lost later."""
    with closing(link):
        try:
            with quiet_libraries():
                own = rank_options(options, seat)
                if own.device_map:  # or pinned memory would take a context on the first card
                    torch.cuda.set_device(own.device_map[""])
                shard = take_shard(open_checkpoint(model, own), seat.rank, seat.size)
                load_plan = plan_shard(shard, own, seat.size)
                agreement = Agreement(link, shard, load_plan, own)
                served = load_planned(model, shard.checkpoint, load_plan, own, agreement)
            link.all_gather_object(_holdings(served))
        except Exception as error:
            link.give_up(_reason(error))
            raise ModelLoadError(_reason(error)) from error
        with closing(served.executor):
            try:
                follow(served.executor, agreement.collectives)
            except Exception as error:
                link.give_up(_reason(error))
                raise EngineError(_reason(error)) from error


def _lead(
    model: str | Path, options: LoadOptions, seat: Seat, link: Link | None, stack: ExitStack
) -> ServedModel:
    """Without a `link` it starts the other ranks, once it knows that they will be of use."""
    if seat.size != options.tensor_parallel_size:
        raise ModelLoadError(f"torchrun has started {seat.size} processes")
    own, shard, load_plan, draft = plan_first_rank(model, options, seat)
    link = link or stack.enter_context(child_ranks(model, options))
    agreement = Agreement(link, shard, load_plan, own)
    logger.info("Loading the shard of rank 0, of %d", seat.size)
    served = load_planned(model, shard.checkpoint, load_plan, own, agreement)
    holdings = link.all_gather_object(_holdings(served))
    if draft:
        served = with_draft(served, draft)
    info = _info_of_all(served.info, holdings)
    stop = stack.pop_all().close
    executor = ParallelExecutor(served.executor, agreement.collectives, stop, splits_cache=shard.splits_cache)
    return replace(served, executor=executor, info=info, lost=link.ended)


def _holdings(served: ServedModel) -> _Holdings:
    device = next(iter(served.info.device_map))
    return _Holdings(device, served.info.weight_bytes, served.info.cache_bytes)


def _info_of_all(own: ModelInfo, holdings: list[_Holdings]) -> ModelInfo:
    places = {}
    for rank, held in enumerate(holdings):
        places[f"{held.device} (rank {rank})"] = f"a shard of {size_text(held.weight_bytes)}"
    logger.info("Ranks: %s", "; ".join(f"{place}: {part}" for place, part in places.items()))
    return replace(
        own,
        device_map=places,
        weight_bytes=sum(held.weight_bytes for held in holdings),
        cache_bytes=sum(held.cache_bytes for held in holdings),
    )


def _reason(error: Exception) -> str:
    if isinstance(error, RunnerError):
        return str(error)
    nccl_cause = str(error).partition("Last error:")[2].strip()  # NCCL gives it on its last lines
    if "/dev/shm" in nccl_cause or "shared memory" in nccl_cause:
        return "NCCL has too little shared memory in /dev/shm; start the container with --shm-size 1g"
    reason = f"{type(error).__name__}: {summary(error)}"
    return f"{reason} ({nccl_cause.splitlines()[0]:.200})" if nccl_cause else reason


def _free_memory() -> None:
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
