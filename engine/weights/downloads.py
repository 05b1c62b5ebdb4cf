"""Public weights, through the caches of their own clients."""

from pathlib import Path

import torch

from halfstep.engine.runtime.errors import UserError
from halfstep.engine.weights.checksums import check_sha256
from halfstep.engine.weights.description import Description, Preprocessing
from halfstep.engine.weights.files import HUB_NAMES
from halfstep.engine.weights.other_configs import PREPROCESSOR


def from_hub(name: str) -> Path:
    """The weights of OWNER/NAME or OWNER/NAME@REVISION, with the configs of the same commit beside them."""
    from huggingface_hub import _CACHED_NO_EXIST, constants, errors, hf_hub_download, try_to_load_from_cache

    repository, _, revision = name.partition("@")
    revision = revision or "main"

    def fetch(file: str) -> Path | None:
        """None if the repository has no such file. The hub's first answer fixes the commit, since a branch moves."""
        nonlocal revision
        try:
            path = Path(hf_hub_download(repository, file, revision=revision))
        except errors.RemoteEntryNotFoundError as error:
            revision = error.response.headers.get("X-Repo-Commit", revision)
            return None
        except errors.LocalEntryNotFoundError:
            is_absent = try_to_load_from_cache(repository, file, revision=revision) is _CACHED_NO_EXIST
            if is_absent or constants.HF_HUB_OFFLINE:
                return None
            raise
        revision = path.parent.name
        return path

    try:
        # The weights come last, so that an interrupted download never leaves them in the cache without their configs.
        config = fetch("config.json")
        if config and b'"model_type"' in config.read_bytes():  # transformers' own key
            fetch(PREPROCESSOR)
        path = next(filter(None, map(fetch, HUB_NAMES)), None)
    except errors.HFValidationError as error:
        raise UserError(f"hf:{name} is not of the form hf:OWNER/NAME, such as hf:timm/resnet50.a1_in1k.") from error
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError) as error:
        raise UserError(f"hf:{name} is not on the hub, or needs `hf auth login`. Check the name.") from error
    except Exception as error:  # from the HTTP client, the transfer backend or the disk
        raise UserError(
            f"cannot download hf:{name}: {_first_line(error.__cause__ or error)}\n"
            "Check the name and the connection, or download it elsewhere and give its folder."
        ) from error
    if path is None and constants.HF_HUB_OFFLINE:
        raise UserError(f"cannot download hf:{name}: HF_HUB_OFFLINE is set, and its weights are not in the cache.")
    if path is None:
        raise UserError(f"hf:{name} has neither {' nor '.join(HUB_NAMES)}.")
    return path


def from_torchvision(name: str, architecture: str) -> tuple[Path, Description]:
    import torchvision

    if architecture not in torchvision.models.list_models():
        raise UserError(f"torchvision has no weights for {architecture}. Look for it under hf:timm/.")
    choices = torchvision.models.get_model_weights(architecture).__members__
    if name not in choices:
        raise UserError(f"torchvision has no {name} for {architecture}. Choose from {', '.join(choices)}.")
    url, transforms = choices[name].url, choices[name].transforms()
    path = Path(torch.hub.get_dir()) / "checkpoints" / url.rpartition("/")[2]  # where torchvision looks too
    checksum = path.stem.rpartition("-")[2]
    if path.exists():
        check_sha256(path, checksum, "Delete it, and it is downloaded again.")
    else:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            torch.hub.download_url_to_file(url, str(path), hash_prefix=checksum)
        except Exception as error:  # from urllib, the checksum or the disk
            raise UserError(
                f"cannot download {url}: {_first_line(error)}\nCheck the connection, or put a copy at {path}."
            ) from error
    preprocessing = Preprocessing(
        transforms.crop_size[0],
        transforms.resize_size[0],
        transforms.interpolation.value,
        tuple(transforms.mean),
        tuple(transforms.std),
    )
    return path, Description(architecture, preprocessing=preprocessing)


def _first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]
