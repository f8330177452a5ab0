"""A reference to the user's code: parsed and located in the flow process, and imported only in a rank."""

import importlib.machinery
import importlib.util
import inspect
import os
import pkgutil
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any, ClassVar, Self

from ..errors import PayloadError, suggestion

# Frames in these files lie between this package and the user's code, and say nothing to the user.
INTERNAL_FILES = (f"{Path(__file__).parents[1]}{os.sep}", "<frozen ", os.path.dirname(importlib.__file__) + os.sep)

# Stands for $PREFECT_GPUSAFE_FOLDER in a script's arguments, `env` and `cwd`. That name itself stays plain text.
FOLDER = PurePosixPath("{prefect_gpusafe.FOLDER}")

_WHAT_TO_WRITE = (
    'Define the function at the top level of a module, and write gpu_task("package.module:function") '
    'or gpu_task("path/file.py:function").'
)


@dataclass(frozen=True, kw_only=True)
class Target:
    """A module or a file."""

    module: str | None = None
    file: str | None = None

    def __str__(self) -> str:
        return f"{self.module or self.file}"

    def locate(self) -> Path | None:
        """Finds the source file without importing anything. Returns None for a module that has no source."""
        if self.module:
            origin = self._origin(self.module)
            return Path(origin) if origin and origin.endswith(".py") and os.path.isfile(origin) else None
        file = Path(self.file or "").expanduser()
        for base in ("", *sys.path[:1]):  # the working folder, then the flow script's
            if (base / file).is_file():
                return (base / file).absolute()
        near = suggestion(file.name, (other.name for other in file.parent.glob("*.py")))
        raise PayloadError(f"There is no file {self.file!r} in {os.getcwd()}.{near}")

    def _origin(self, module: str) -> str | None:
        return _find_spec(module, here=False).origin

    def import_module(self) -> Any:
        """Runs the user's module, so only a rank or a throwaway process may call this."""
        file = self.locate()
        if self.module or not file:
            return importlib.import_module(self.module or "")
        name, base = file.stem, file.parent
        while (base / "__init__.py").exists():
            name, base = f"{base.name}.{name}", base.parent
        sys.path.insert(0, str(base))
        sys.path.append(str(file.parent))
        if _dotted(name) and name not in sys.modules:
            return importlib.import_module(name)
        # The file's name is taken, or cannot be imported: "random.py", "train-v1.2.py".
        loader = importlib.machinery.SourceFileLoader("gpusafe_target", str(file))
        spec = importlib.util.spec_from_loader(loader.name, loader)
        assert spec
        module = sys.modules[loader.name] = importlib.util.module_from_spec(spec)
        loader.exec_module(module)
        return module


@dataclass(frozen=True)
class FunctionTarget(Target):
    """A function in a module or a file, which each rank calls."""

    function: str
    flow_module: str | None = None  # the flow's process has the file under this name, which no rank could import
    # The flow's command line, as it stood when the task was defined.
    argv: tuple[str, ...] = field(default_factory=lambda: tuple(sys.argv[1:]), compare=False, repr=False, kw_only=True)

    can_fork: ClassVar[bool] = True  # Its ranks may be forked from a launcher that has imported torch.
    has_folder: ClassVar[bool] = False  # $PREFECT_GPUSAFE_FOLDER
    has_result: ClassVar[bool] = True  # Without a result, exit status 0 means success.
    output_is_progress: ClassVar[bool] = False

    def __str__(self) -> str:
        """Names the target.

        The name is part of a call's identity, so the flow's own file goes by its stem, wherever it was cloned to.
        """
        home = Path(self.file).stem if self.flow_module and self.file else super().__str__()
        return f"{home}:{self.function}"

    @property
    def short_name(self) -> str:
        return self.function.rpartition(".")[2]

    @classmethod
    def of(cls, target: object) -> Self:
        if isinstance(target, str | os.PathLike):
            return cls._parse(os.fspath(target).strip())
        if not inspect.isfunction(target):
            raise PayloadError(f"A {type(target).__name__} cannot be a target. {_WHAT_TO_WRITE}")
        name, module = target.__qualname__, target.__module__
        if "<" in name:
            kind = "A lambda" if name.endswith("<lambda>") else f"The closure {name}"
            raise PayloadError(f"{kind} cannot be imported by a rank. {_WHAT_TO_WRITE}")
        if not is_flow_module(module) and (_dotted(module) or module not in sys.modules):
            return cls(name, module=module)
        namespace = inspect.unwrap(target).__globals__
        file, spec = namespace.get("__file__") or "", namespace.get("__spec__")
        if not os.path.isfile(file) or os.path.abspath(inspect.getfile(inspect.unwrap(target))) != os.path.abspath(
            file
        ):
            raise PayloadError(
                f"{name} is defined in __main__ with no file, as in a notebook, so a rank cannot import it. Put it "
                f'in a file, for example with %%writefile training.py, and write gpu_task("training:{name}").'
            )
        if module == "__main__" and spec:  # python -m
            return cls(name, module, module=spec.name)
        return cls(name, module, file=os.path.abspath(file))

    @classmethod
    def _parse(cls, text: str) -> Self:
        home, _, function = (part.strip() for part in text.rpartition(":" if ":" in text else "."))
        function = function.removesuffix("()")
        if ":" in text and home.endswith(".py") and _dotted(function):
            return cls(function, file=home)
        if not (_dotted(home) and _dotted(function)) or home == "__main__" or text.endswith(".py"):
            raise PayloadError(f"{text!r} does not name an importable function. {_WHAT_TO_WRITE}")
        return cls(function, module=home)

    def find_function(self, module: Any) -> Callable[..., Any]:
        found = module
        for name in self.function.split("."):
            if not hasattr(found, name):
                raise self.missing_function(name, dir(found))
            found = getattr(found, name)
        if hasattr(found, "task_key"):  # a decorator has made it a task, which a rank must not run as one
            found = found.fn
        if not callable(found):
            raise PayloadError(f"{self} is a {type(found).__name__}, not a function. {_WHAT_TO_WRITE}")
        if inspect.isgeneratorfunction(found) or inspect.isasyncgenfunction(found):
            raise PayloadError(f"{self} is a generator, so calling it would train nothing. Return a value.")
        return found  # type: ignore[no-any-return]

    def missing_function(self, name: str, known: list[str]) -> PayloadError:
        return PayloadError(f"{self.module or self.file} defines no {name!r}.{suggestion(name, known)}")

    def check_call(self, signature: inspect.Signature, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        try:
            signature.bind_partial(*args, **kwargs)  # a misspelt name explains a missing one
            signature.bind(*args, **kwargs)
        except TypeError as error:
            unknown = (name for name in kwargs if name not in signature.parameters)
            near = "".join(suggestion(name, signature.parameters) for name in unknown)
            raise PayloadError(f"The arguments do not fit {self}{signature}: {error}.{near}") from None


@dataclass(frozen=True)
class ScriptTarget(Target):
    """A module or a file that each rank runs as `__main__`, as under torchrun."""

    flow_module: ClassVar[None] = None
    argv: ClassVar[tuple[str, ...]] = ()
    can_fork: ClassVar[bool] = False
    has_folder: ClassVar[bool] = True
    has_result: ClassVar[bool] = False
    output_is_progress: ClassVar[bool] = True

    @property
    def short_name(self) -> str:
        return self.module.rpartition(".")[2] if self.module else Path(self.file or "").stem

    @classmethod
    def of(cls, script: object) -> Self:
        text = os.fspath(script).strip() if isinstance(script, str | os.PathLike) else ""
        if text.endswith(".py") or (isinstance(script, os.PathLike) or os.path.isfile(text)):
            return cls(file=text)
        if not _dotted(module := text.removeprefix("-m ").strip()):
            raise PayloadError(
                f'{script!r} names no script. Write gpu_script("train.py") or gpu_script("package.module"), '
                'and give the arguments to the call: .submit("--lr", "0.1").'
            )
        return cls(module=module)

    def _origin(self, module: str) -> str | None:
        spec = _find_spec(module, here=True)
        if spec.submodule_search_locations:
            return os.path.join(next(iter(spec.submodule_search_locations)), "__main__.py")
        return spec.origin


TaskTarget = FunctionTarget | ScriptTarget


def is_flow_module(name: str) -> bool:
    """Returns whether this is the module name that Python gives to a script, or Prefect to a deployed flow's file."""
    return name == "__main__" or name.startswith("__prefect_loader")


def missing_guard(file: object) -> PayloadError:
    return PayloadError(
        f"Each rank imports {file}, and that would start the flow again. Put the lines that run or serve it "
        'under `if __name__ == "__main__":`.'
    )


def with_folder(text: str, folder: str) -> str:
    return text.replace(str(FOLDER), folder)


def _dotted(text: str) -> bool:
    return all(part.isidentifier() for part in text.split("."))


def _find_spec(module: str, *, here: bool) -> importlib.machinery.ModuleSpec:
    """Finds a module without importing it. With `here`, the working folder is searched first, as under `python -m`."""
    if spec := getattr(sys.modules.get(module), "__spec__", None):
        return spec  # type: ignore[no-any-return]
    parent, _, name = module.rpartition(".")
    if parent:
        # importlib.util.find_spec would import the parent.
        folders = list(_find_spec(parent, here=here).submodule_search_locations or ())
        spec = importlib.machinery.PathFinder.find_spec(name, folders)
        if spec and spec.origin is None:  # a namespace package, whose own path would look up the parent
            spec.submodule_search_locations = [os.path.join(folder, name) for folder in folders]
    else:
        first = [os.getcwd()] if here else []
        folders = [*first, *sys.path]
        spec = importlib.machinery.PathFinder.find_spec(name, first) or importlib.util.find_spec(name)
    if spec is None:
        near = suggestion(name, (found.name for found in pkgutil.iter_modules(folders)))
        where = f"the package {parent!r}" if parent else "sys.path"
        raise PayloadError(
            f"There is no module {name!r} in {where}.{near} A target is importable from the flow's "
            'process, or is written as "path/file.py:function".'
        )
    return spec
