"""`jaxgate import`."""

from argparse import ArgumentParser, Namespace

from jaxgate._io.console import output
from jaxgate.interop.weight_files import locate_class_names, read_class_names
from jaxgate.runs import import_run
from jaxgate.runs.importing import NO_HEAD

_NAMES_SHOWN = 3
_IMAGENET_CLASSES = 1000


def add_arguments(parser: ArgumentParser) -> None:
    """Declares the command's flags."""
    parser.add_argument(
        "source", metavar="SOURCE", help="PyTorch weights, their folder, a Hugging Face name, or an export"
    )
    parser.add_argument(
        "overrides", nargs="*", default=[], metavar="key=value", help="such as data.mean=[...]"
    )
    parser.add_argument("--out", metavar="DIR", required=True)
    parser.add_argument(
        "--classes", metavar="FILE", help="class names: one to a line, as .json, or a Hugging Face model's"
    )
    parser.add_argument(
        "--weights", metavar="NAME", help="which network of a checkpoint to take; default: the averaged one"
    )
    parser.add_argument(
        "--trust-code", action="store_true", help="import the parts of your own that an export names"
    )


def _describe_names(names: tuple[str, ...]) -> str:
    if names == tuple(map(str, range(_IMAGENET_CLASSES))):
        return "The classes are only numbered. For ImageNet's names, add --classes microsoft/resnet-50"
    if names == tuple(map(str, range(len(names)))):
        return "The classes are only numbered. --classes FILE gives them names."
    return f"The classes begin with {', '.join(map(repr, names[:_NAMES_SHOWN]))}."


def run(arguments: Namespace) -> None:
    """Stores the weights as a run, and says how its images will be prepared."""
    class_names = read_class_names(locate_class_names(arguments.classes)) if arguments.classes else None
    stored = import_run(
        arguments.source,
        arguments.out,
        arguments.overrides,
        class_names,
        weights=arguments.weights,
        trust_code=arguments.trust_code,
    )
    known = stored.preprocessing
    name, out = stored.config.model.name, arguments.out
    if known.class_names == (NO_HEAD,):
        output.print(f"Imported a {name} with no head into {out}")
        output.print(f"To train one: jaxgate train finetune pretrained.run={out} data.source=PHOTOS")
    else:
        classes = "1 class" if len(known.class_names) == 1 else f"{len(known.class_names)} classes"
        output.print(f"Imported a {name} with {classes} into {out}")
        output.print(_describe_names(known.class_names))
    output.print(
        f"It will be fed {known.image_shape} images with mean {known.mean} and std {known.std}, "
        f"cropped to {known.crop_fraction:g} of each side and {'stretched' if known.stretch else 'resized'} "
        f"with the {known.interpolation} filter."
    )
