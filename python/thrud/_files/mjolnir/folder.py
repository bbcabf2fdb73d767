"""Where things are in Mjolnir's `configs/<vendor>/<model>/<NAME>/`."""

from pathlib import Path

CONFIG_FILE = "config.yaml"

_MOUNT = "/configs/"


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._model = path.parent
        self.draft_vocab_places = [
            self._model / part / "draft_vocab.json" for part in ("", "kv_scales")
        ]

    @property
    def env_file(self) -> Path:
        return self.path / ".env"

    def overlay(self, platform: str) -> Path:
        return self.path / "platforms" / f"{platform}.yaml"

    def has_overlays(self) -> bool:
        return any((self.path / "platforms").glob("*.yaml"))

    def entries(self) -> list[Path]:
        """What is in the folder, and in its `platforms`."""
        platforms = self.path / "platforms"
        inside = list(platforms.iterdir()) if platforms.is_dir() else []
        return sorted({*self.path.iterdir(), *inside} - ({platforms} if inside else set()))

    def scales(self) -> list[Path]:
        places = self._model / "kv_scales.json", self._model / f"{self.path.name}.kv_scales.json"
        newer = self._model / "kv_scales"
        found = [newer / "e2m3.json", *sorted(newer.glob("*.kv_scales.json")), *places]
        return [path for path in found if path.is_file()]

    def draft_vocab(self) -> Path | None:
        return next((path for path in self.draft_vocab_places if path.is_file()), None)

    def expand(self, value: str) -> str:
        """Turns the paths and `{configs}` in a value of `.env` into local paths."""
        return self.local(value).replace("{configs}", str(self._model))

    def local(self, text: str) -> str:
        """A path in Mjolnir's container, as this folder's own. Other text is unchanged."""
        if not text.startswith(_MOUNT):
            return text
        return str(self._model.parent.parent / text.removeprefix(_MOUNT).lstrip("/"))
