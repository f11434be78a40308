"""Out-of-core episodes, which stay in Parquet files and are read one file at a time."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple, NoReturn, Unpack, override
lazy import uuid

import numpy as np
from numpy.typing import ArrayLike
lazy import pandas as pd
lazy import pyarrow as pa
lazy import pyarrow.compute as pc

from fastirl.data.compact import CompactAttributes
from fastirl.data.covariates import Covariates
from fastirl.data.episodes import ZERO_WEIGHTS_MESSAGE, Episodes
from fastirl.data.hashing import Hashes, hash_array
from fastirl.data.weight_columns import resolve_weight_column
from fastirl.data.weights import infer_weight_type
from fastirl.utils.arrays import Array, Bools, validate_integer
from fastirl.utils.exceptions import InputError, prefix_errors
from fastirl.utils.label_variants import check_label_variants, normalize_labels
from fastirl.utils.typing import FilePath, Label
lazy from fastirl.data.duplicates import DuplicateDetector
lazy from fastirl.data.tables import (
    ColumnOptions,
    TableOptions,
    read_episodes,
)
lazy from fastirl.io.columns import is_text
lazy from fastirl.io.derived_columns import match_rows
lazy from fastirl.io.headers import find_column_name
lazy from fastirl.io.parquet import (
    append_carried_rows,
    compute_membership,
    get_hashable_column,
    get_raw_column,
    get_unique_labels,
    list_parquet_files,
    make_schema_error,
    parse_hive_partitions,
    read_file_signature,
    read_parquet_file,
    read_parquet_header,
)
lazy from fastirl.io.readers import read_table
lazy from fastirl.io.table import OptionalColumnName
lazy from fastirl.utils.compound_labels import validate_column_names

_PER_EPISODE_ATTRIBUTES = frozenset(
    {"state_sequences", "action_sequences", "clusters", "names", *CompactAttributes._fields}
)
_READER_OPTIONS = (
    *("episode", "step", "state", "action", "weight", "weight_type", "cluster", "next_state"),
    *("covariates", "origin", "gaps", "where", "bins", "decimal"),
)
_ROW_INDEX_COLUMN = "__row_index__"
_ID_SAMPLE_SIZE = 5000


class EpisodeTotals(NamedTuple):
    """Sums over all partitions."""

    weighted_episode_count: float
    weighted_decision_count: float
    squared_weight_sum: float
    episode_count: int
    """The unweighted number of episodes, including those of weight 0."""
    decision_count: int
    """The unweighted number of decisions of positive weight."""
    unit_count: float
    """The number of independent episodes, where a frequency weight counts copies."""
    cluster_count: int
    is_clustered: bool
    is_weighted: bool


class PartitionedEpisodes(Episodes):
    """The implementation of `Demonstrations.from_parts`, which documents it."""

    is_out_of_core = True

    def __init__(
        self,
        files: FilePath | Iterable[FilePath],
        *,
        episode: str,
        step: str,
        cluster: OptionalColumnName,
        origin: int | None,
        **options: Unpack[ColumnOptions],
    ) -> None:
        if unknown := options.keys() - set(_READER_OPTIONS):
            raise InputError(
                f"from_parts has no option {min(unknown)}. It takes {', '.join(_READER_OPTIONS)}."
            )
        paths = list_parquet_files(files)
        self._file_signatures = {path: read_file_signature(path) for path in paths}
        self._hive_partitions = parse_hive_partitions(paths, files)
        headers = {path: read_parquet_header(path, self._hive_partitions[path]) for path in paths}
        self.files = [path for path, (_, row_count) in headers.items() if row_count]
        if not self.files:
            raise InputError(f"The {len(paths):,} files have no rows. Give at least one decision.")
        # A column that any file has is required of all, so no file is silently read without it.
        names = [*dict.fromkeys(name for path in self.files for name in headers[path][0])]
        if cluster is None:
            cluster = find_column_name("cluster", names) or False
        self._where = options.pop("where", None)
        self._options = TableOptions(episode=episode, step=step, cluster=cluster, **options)
        self._totals: EpisodeTotals | None = None
        weight_type = self._resolve_weight_column(names)
        # Rows that share a value in one of these columns must be in the same partition.
        self._key_columns = [episode, cluster] if cluster else [episode]
        if self._where is not None:
            self.files = [
                path for path in self.files if len(self._read_file(path, self._key_columns))
            ]
            if not self.files:
                raise InputError(f"No row of any part meets where={self._where!r}. Check it.")
        min_step = self._scan_key_columns(step)
        self.origin = (
            min_step if origin is None else validate_integer(origin, "origin", minimum=-(2**53))
        )
        self._options["origin"] = self.origin
        self.is_origin_known = origin is not None or min_step == 0
        if self._options["weight"] and weight_type != "frequency":
            self._scan_weights(weight_type)

    def __getattr__(self, name: str) -> NoReturn:
        if name in _PER_EPISODE_ATTRIBUTES:
            raise self.make_out_of_core_error("This")
        raise AttributeError(name)

    def __len__(self) -> int:
        return self.totals.episode_count

    def __repr__(self) -> str:
        return f"Demonstrations(in {len(self.files):,} Parquet parts)"

    @property
    @override
    def compact(self) -> NoReturn:
        raise self.make_out_of_core_error("This")

    @property
    @override
    def covariates(self) -> Covariates:
        if self._options.get("covariates"):
            raise self.make_out_of_core_error("This use of covariates")
        return frozendict()

    @property
    @override
    def episodes(self) -> float:
        return self.totals.weighted_episode_count

    @property
    @override
    def decisions(self) -> float:
        return self.totals.weighted_decision_count

    @property
    @override
    def squared_weight_sum(self) -> float:
        return self.totals.squared_weight_sum

    @property
    @override
    def is_weighted(self) -> bool:
        return self.totals.is_weighted

    @property
    @override
    def sample_size(self) -> tuple[float, float]:
        if self.weight_type == "frequency":
            return self.episodes, self.decisions
        return self.totals.unit_count, self.totals.decision_count

    @property
    def totals(self) -> EpisodeTotals:
        """The sums over all partitions, which any complete `iter_partitions` pass computes."""
        if self._totals is None:
            for _ in self.iter_partitions():
                pass
        assert self._totals is not None
        return self._totals

    @override
    def reweighted(self, weights: ArrayLike | None, *, weight_type: str | None = None) -> NoReturn:
        raise self.make_out_of_core_error("Reweighting")

    @override
    def with_weights(self, weights: ArrayLike | None) -> NoReturn:
        raise self.make_out_of_core_error("Resampling")

    @override
    def iter_partitions(self) -> Iterator[Episodes]:
        """Yield the episodes in partitions that hold whole episodes and clusters."""
        sums, skipped_count, is_clustered, is_weighted = np.zeros(7), 0, False, False
        for name, table in self._iter_tables(None):
            if self._has_only_zero_weights(table):
                episode_column = get_hashable_column(table, self._key_columns[0])
                skipped_count += len(get_unique_labels(episode_column))
                continue
            with prefix_errors(name):
                partition = read_episodes(Episodes, table, **self._options)[0]
            del table
            partition.is_origin_known, partition.partition_name = self.is_origin_known, name
            if self.weight_type == "sampling":
                partition.weights = partition.weights / self.weight_scale
                partition.weight_type, partition.weight_scale = self.weight_type, self.weight_scale
            is_weighted |= partition.is_weighted
            is_clustered |= partition.clusters is not None
            if partition.clusters is None and self._totals and self._totals.is_clustered:
                # A gap in any partition makes a cluster of every episode.
                partition.clusters = np.arange(len(partition))
            sums += _count_partition(partition)
            yield partition
            del partition
        *weighted_sums, episode_count, decision_count, unit_count, cluster_count = sums.tolist()
        if not decision_count:
            raise InputError(ZERO_WEIGHTS_MESSAGE)
        counts = int(episode_count) + skipped_count, int(decision_count), unit_count
        self._totals = EpisodeTotals._make(
            (*weighted_sums, *counts, int(cluster_count), is_clustered, is_weighted)
        )

    def make_out_of_core_error(self, operation: str) -> InputError:
        """Return the error for an `operation` that needs all episodes in memory."""
        return InputError(
            f"{operation} needs all the episodes at once, and these are read in parts. Parts "
            "support fitting and scoring a Tabular model with given transitions, with any `errors` "
            "but the bootstrap. For the rest, read a sample with Demonstrations.from_table."
        )

    def _resolve_weight_column(self, column_names: list[str]) -> str | None:
        """Set the options with which each file's weights are read, and return any declared type."""
        options = self._options
        roles = "episode", "step", "state", "action", "cluster", "next_state", "covariates"
        column, weight_type = resolve_weight_column(
            str(self.files[0]) if len(self.files) == 1 else f"the parts from {self.files[0]} on",
            column_names,
            options.get("weight"),
            options.get("weight_type"),
            used_columns=[
                name for role in roles for name in validate_column_names(options.get(role) or role)
            ],
        )
        # As frequencies, the weights stay unscaled until `iter_partitions` applies the global type.
        options.update(weight=column or False, weight_type=column and "frequency")
        return weight_type

    def _scan_weights(self, declared_type: str | None) -> None:
        """Set the type and the scale of the weights from all partitions."""
        is_sampling, mean, count = declared_type == "sampling", 0.0, 0
        for partition in self.iter_partitions():
            is_sampling |= infer_weight_type(partition.weights) == "sampling"
            positive = partition.weights[partition.weights > 0]
            count += len(positive)
            mean += float(((positive - mean) / count).sum())
        if is_sampling:
            self.weight_type, self.weight_scale, self._totals = "sampling", mean, None

    def _has_only_zero_weights(self, table: pa.Table) -> bool:
        name = self._options["weight"]
        if not name or find_column_name(name, table.column_names) is None:
            return False
        return bool((get_hashable_column(table, name).to_numpy() == 0).all())

    def _iter_tables(self, columns: list[str] | None) -> Iterator[tuple[str, pa.Table]]:
        """Yield each file's rows and name, deferring any episode or cluster that continues."""
        carried = None
        for path, next_path in zip(self.files, [*self.files[1:], None], strict=True):
            table, name = self._read_file(path, columns), str(path)
            if self._where is not None:
                name += " (the rows that meet `where`)"
            if carried is not None:
                table = append_carried_rows(table, carried, path)
                name += " and the rows carried into it"
            carried = None
            if next_path is not None:
                is_continued = self._find_continued_rows(
                    table, self._read_file(next_path, self._key_columns), next_path
                )
                if is_continued.any():
                    carried, table = table.filter(is_continued), table.filter(~is_continued)
                    name = f"{name}, less the rows that continue in the next part"
            if len(table):
                yield name, table
            del table

    def _read_file(self, path: Path, columns: list[str] | None) -> pa.Table:
        if read_file_signature(path) != self._file_signatures[path]:
            raise InputError(f"{path} has changed since it was first read. Call from_parts again.")
        if self._where is None:
            return read_parquet_file(path, columns, self._hive_partitions[path])
        return self._filter_rows(
            read_parquet_file(path, None, self._hive_partitions[path]), path, columns
        )

    def _filter_rows(self, table: pa.Table, path: Path, columns: list[str] | None) -> pa.Table:
        """Return the rows of a file that meet `where`."""
        # With an index column no row is empty, so the mask has an entry for every row.
        indexed = table.append_column(_ROW_INDEX_COLUMN, pa.array(np.arange(len(table))))
        with prefix_errors(str(path)):
            required = [_ROW_INDEX_COLUMN, *(columns or ())]
            rows = read_table(indexed, "part", required, decimal=self._options.get("decimal"))
            return table.filter(match_rows(rows, self._where))

    def _find_continued_rows(self, table: pa.Table, next_table: pa.Table, path: Path) -> Bools:
        """Return the rows whose episode, or whose episode's cluster, is in the next file."""
        keys = self._key_columns
        episodes, *cluster_columns = (get_hashable_column(table, name) for name in keys)
        next_episodes, *next_columns = (get_hashable_column(next_table, name) for name in keys)
        try:
            is_continued = compute_membership(episodes, next_episodes)
            for clusters, next_clusters in zip(cluster_columns, next_columns, strict=True):
                is_shared = is_continued | compute_membership(clusters, next_clusters)
                is_shared = compute_membership(clusters, clusters.filter(is_shared)) | is_continued
                is_continued = compute_membership(episodes, episodes.filter(is_shared))
        except pa.ArrowException as error:
            raise make_schema_error(path, error) from None
        return is_continued

    def _scan_key_columns(self, step: str) -> int:
        """Check that no episode or cluster is in two partitions, and return the smallest step."""
        min_step = np.inf
        with ExitStack() as stack:
            detectors = [
                (column, *(stack.enter_context(DuplicateDetector()) for _ in range(2)))
                for column in self._key_columns
            ]
            for name, table in self._iter_tables([*self._key_columns, step]):
                steps = get_hashable_column(table, step)
                if not (pa.types.is_integer(steps.type) or pa.types.is_floating(steps.type)):
                    raise InputError(
                        f"In {name}, {step} is of type {steps.type}. Parts need whole numbers."
                    )
                min_step = min(min_step, pc.call_function("min", [steps]).as_py() or 0)
                for column, duplicates, variants in detectors:
                    duplicates.add_labels(get_unique_labels(get_hashable_column(table, column)))
                    variants.add_labels(pd.unique(_normalize_column(table, column)[1]))
            for column, duplicates, variants in detectors:
                if len(hashes := duplicates.find_duplicate_hashes()):
                    self._check_no_duplicates(column, hashes)
                if len(hashes := variants.find_duplicate_hashes()):
                    self._check_label_variants(column, hashes)
        # The table reader rejects larger steps, and names their row.
        return int(min_step) if abs(min_step) < 2**53 else 0

    def _check_label_variants(self, column: str, hashes: Hashes) -> None:
        """Reject two spellings of one label in different partitions."""
        candidates: list[str] = []
        for _, table in self._iter_tables(self._key_columns):
            labels, keys = _normalize_column(table, column)
            if len(candidates) < _ID_SAMPLE_SIZE:  # to recognize case-sensitive IDs
                candidates += labels[:_ID_SAMPLE_SIZE].tolist()
            candidates += labels[np.isin(hash_array(keys), hashes)].tolist()
        check_label_variants(dict.fromkeys(candidates), f"values of {column} in the parts")

    def _check_no_duplicates(self, column: str, hashes: Hashes) -> None:
        locations: dict[Label, str] = {}
        for name, table in self._iter_tables(self._key_columns):
            labels = get_unique_labels(get_hashable_column(table, column))
            for label in labels[np.isin(hash_array(labels), hashes)].tolist():
                if locations.setdefault(label, name) != name:
                    is_uuid = get_raw_column(table, column).type == pa.uuid()
                    label_text = str(uuid.UUID(bytes=label)) if is_uuid else label
                    raise InputError(
                        f"The {column} {label_text!r} is in {locations[label]}, and again in "
                        f"{name}. It may continue from one part into the next only. Sort or "
                        f"partition the rows by {self._key_columns[-1]}, or give each its own "
                        "label."
                    )


def _count_partition(partition: Episodes) -> Array:
    """Return the first seven fields of `EpisodeTotals` for one partition."""
    is_included = partition.weights > 0
    unit_count = cluster_count = np.count_nonzero(is_included)
    if partition.weight_type == "frequency":
        unit_count = np.maximum(partition.weights[is_included], 1.0).sum()
    if partition.clusters is not None:
        cluster_count = np.count_nonzero(np.bincount(partition.clusters[is_included]))
    weighted_sums = partition.episodes, partition.decisions, partition.squared_weight_sum
    decision_count = partition.lengths[is_included].sum()
    return np.array([*weighted_sums, len(partition), decision_count, unit_count, cluster_count])


def _normalize_column(table: pa.Table, name: str) -> tuple[Array, Array]:
    """Return a text column's distinct labels and their normalized keys; none if categorical."""
    column = get_hashable_column(table, name)
    if not is_text(column) or pa.types.is_dictionary(get_raw_column(table, name).type):
        return np.zeros(0, object), np.zeros(0, object)
    labels = get_unique_labels(column)
    return labels, np.array(normalize_labels(labels.tolist()), object)
