"""Where each setting stands in a paper's table: methods as rows, and settings as columns."""

import math
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

from fedsim.core.errors import InputError, suggest
from fedsim.experiments.reports.study import Setting, Study, format_value

_MOST_COLUMNS = 6
_METHOD = "strategy.name"


@dataclass(frozen=True)
class Arrangement:
    """Keys that fit neither in rows nor in columns make blocks. Rows compete within a block."""

    study: Study

    @cached_property
    def column_keys(self) -> list[str]:
        over, wanted = self.study.settings.over, self.study.options.columns
        if wanted is not None:
            if wanted not in over:
                hint = suggest(wanted, over) if over else "Leave the option out."
                raise InputError(f"--columns: '{wanted}' is not a key of the grid. {hint}")
            return [wanted]
        keys: list[str] = []
        for key in reversed([key for key in over if key not in self.row_keys]):
            if math.prod(len(over[k]) for k in (key, *keys)) <= _MOST_COLUMNS:
                keys.insert(0, key)
        return keys

    @cached_property
    def row_keys(self) -> list[str]:
        settings = self.study.settings
        keys = [key for key in settings.over if key != self.study.options.columns]
        return [_METHOD] if _METHOD in keys else [] if settings.variants else keys[:1]

    @cached_property
    def block_keys(self) -> list[str]:
        placed = {*self.row_keys, *self.column_keys}
        return [key for key in self.study.settings.over if key not in placed]

    @property
    def row_title(self) -> str:
        is_method = self.study.settings.variants or self.row_keys in ([], [_METHOD])
        return "Method" if is_method else self.study.key_label(self.row_keys[0])

    def row(self, setting: Setting) -> str:
        names = filter(None, map(self.study.label, self._row_names(setting)))
        return ", ".join(names) or self.study.label(self.study.name)

    def column(self, setting: Setting) -> str:
        return self.study.describe({key: setting.point[key] for key in self.column_keys})

    def block(self, setting: Setting) -> str:
        return self.study.describe({key: setting.point[key] for key in self.block_keys})

    def rivals(self, setting: Setting) -> list[Setting]:
        """The settings in the same block and column, itself among them."""
        return self._groups[self._group_of(setting)]

    def baseline(self, setting: Setting) -> Setting | None:
        """The rival that the option `baseline` names."""
        if (name := self.study.options.baseline) is None:
            return None
        for rival in self.rivals(setting):
            if name in (self.row(rival), ", ".join(filter(None, self._row_names(rival)))):
                return rival
        rows = map(self.row, self.study.compared)
        raise InputError(f"--baseline: the table has no row '{name}'. {suggest(name, rows)}")

    def _row_names(self, setting: Setting) -> list[str]:
        return [setting.variant, *(format_value(setting.point[key]) for key in self.row_keys)]

    def _group_of(self, setting: Setting) -> str:
        return repr([setting.point[key] for key in (*self.block_keys, *self.column_keys)])

    @cached_property
    def _groups(self) -> dict[str, list[Setting]]:
        groups = defaultdict(list)
        for setting in self.study.compared:
            groups[self._group_of(setting)].append(setting)
        return groups
