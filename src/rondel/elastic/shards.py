"""Writes and reads sharded tensors in the format of torch.distributed.checkpoint.

Its planner and writer are driven here without collectives, so that each rank can write in the background.
"""

import io
import pickle
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.default_planner import create_default_global_save_plan
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor import empty as empty_dtensor

from rondel.compat.serialization import is_checkpoint_record
from rondel.elastic.checkpoint import CheckpointError


def _is_ours(value: Any) -> bool:
    """Of the ranks that hold the same shard, the first writes it. An empty shard is left out."""
    if not isinstance(value, DTensor):
        return True
    if (coordinates := value.device_mesh.get_coordinate()) is None:
        return False
    sharing = zip(value.placements, coordinates, strict=True)
    first = not any(at for placement, at in sharing if placement.is_replicate() or not value.numel())
    return first and bool(value.to_local().numel() or not value.numel())


def write(folder: Path, rank: int, shards: Mapping[str, Any]) -> set[str]:
    """Returns the names of the files. What they hold is noted for `write_index`."""
    planner, writer = dcp.DefaultSavePlanner(flatten_state_dict=False), dcp.FileSystemWriter(folder)
    planner.set_up_planner({key: value for key, value in shards.items() if _is_ours(value)})
    plans = [dcp.SavePlan([])] * rank + [planner.create_local_plan()]  # a plan's position names its file
    results = writer.write_data(writer.prepare_global_plan(plans)[rank], planner).wait()
    (folder / f"{rank}.plan").write_bytes(pickle.dumps((plans[rank], results)))
    return {result.storage_data.relative_path for result in results}


def write_index(folder: Path, size: int) -> None:
    notes = [folder / f"{rank}.plan" for rank in range(size)]
    plans, results = zip(*map(_unpickle, notes), strict=True)
    dcp.FileSystemWriter(folder).finish(create_default_global_save_plan(list(plans))[1], list(results))
    for path in notes:
        path.unlink()


class _Unpickler(pickle.Unpickler):
    """torch's index is a pickle. This reads its records, and nothing else."""

    def find_class(self, module: str, name: str) -> Any:
        if not is_checkpoint_record(module, name):
            raise CheckpointError(
                f"an index of shards may not name {module}.{name}, since loading runs no code."
            )
        return super().find_class(module, name)


def _unpickle(path: Path) -> Any:
    with path.open("rb") as file:
        return _Unpickler(file).load()


class _Planner(dcp.DefaultLoadPlanner):
    def load_bytes(self, read_item: dcp.ReadItem, value: io.BytesIO) -> None:
        self.state_dict[read_item.dest_index.fqn] = torch.load(value, weights_only=True)


@torch.inference_mode(False)
def read(folder: Path, target: Callable[[str, torch.Size, torch.dtype], Tensor | None]) -> dict[str, Any]:
    """Fill the tensor that `target` gives for each key, unless it is None. Only local shards are read."""
    reader, planner = dcp.FileSystemReader(folder), _Planner(flatten_state_dict=False)
    index, found = _unpickle(folder / ".metadata"), dict[str, Any]()
    for key, entry in index.state_dict_metadata.items():
        if not isinstance(entry, dcp.TensorStorageMetadata):
            found[key] = None
        elif (tensor := target(key, entry.size, entry.properties.dtype)) is not None:
            found[key] = tensor
    planner.set_up_planner(found, index)
    reader.set_up_storage_reader(index, False)
    reader.read_data(planner.create_local_plan(), planner).wait()
    return dict.fromkeys(index.state_dict_metadata) | found


def whole(key: str, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="cpu")


def like(
    templates: Mapping[str, Tensor | None], saved: Mapping[str, list[Any]]
) -> Callable[[str, torch.Size, torch.dtype], Tensor | None]:
    """A `target` that shards each tensor as its template is: the tensor at its key, or its parameter.

    A template of None stands for another rank's. With none that fits, the `saved` dimensions are sharded.
    """
    meshes = {
        each.device_mesh.ndim: each.device_mesh for each in templates.values() if isinstance(each, DTensor)
    }

    def target(key: str, shape: torch.Size, dtype: torch.dtype) -> Tensor | None:
        at = key if key in templates else key.rpartition(".")[0]
        template = templates.get(at)
        if at in templates and not isinstance(template, DTensor):
            return None if template is None else whole(key, shape, dtype)
        if isinstance(template, DTensor) and template.shape == shape:
            return torch.empty_like(template, dtype=dtype, requires_grad=False)
        if key not in saved:
            return whole(key, shape, dtype)
        device, *dimensions = saved[key]
        if len(dimensions) == 1 and 1 not in meshes and dist.is_initialized():
            meshes[1] = DeviceMesh(device, list(range(dist.get_world_size())))
        if not (mesh := meshes.get(len(dimensions))):
            raise ValueError(
                f"{key} is sharded over a mesh of {len(dimensions)} dimensions, and the state has none."
            )
        placements = [Replicate() if dimension is None else Shard(dimension) for dimension in dimensions]
        return empty_dtensor(shape, dtype=dtype, device_mesh=mesh, placements=placements)

    return target
