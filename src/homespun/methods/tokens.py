"""Trains the rows of single tokens in the embedding and the head, while the rest stay frozen."""

from collections.abc import Collection

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from homespun.errors import ModelError
from homespun.formats.adapter import Adapter, Factors, Rows
from homespun.model.network import Network
from homespun.ops.layers import TokenTable

ALIKE = 0.995  # the cosine above which two rows have plainly never been told apart


@torch.no_grad()
def find_untrained(network: Network, tokens: Collection[int]) -> list[int]:
    """Those whose row is next to nothing, or a twin of another token's."""
    wanted = torch.tensor(sorted(tokens), dtype=torch.long)
    untrained = torch.zeros(len(wanted), dtype=torch.bool)
    for table in set(network.tables) if tokens else ():
        rows, twins, sizes = table(wanted).cpu(), torch.zeros(len(wanted)), []
        for piece in table.matrix[: network.vocabulary].split(2048):
            piece = piece.cpu().float()
            sizes.append(piece.norm(dim=1))
            twins += (F.normalize(rows) @ piece.T > ALIKE * sizes[-1]).sum(dim=1)
        untrained |= (twins > 1) | (rows.norm(dim=1) < 0.01 * torch.cat(sizes).median())
    return wanted[untrained].tolist()


def train_rows(network: Network, tokens: Collection[int]) -> None:
    for table in set(network.tables) if tokens else ():
        changed = torch.cat([table.changed.cpu(), torch.tensor(list(tokens))]).unique()
        _set_rows(table, Rows(changed, table(changed).detach()))


def add_rows(network: Network, known: int, wanted: int) -> None:
    """Trains the tokens from `known` up to `wanted`, from the mean of the others. They may have had padding rows."""
    train_rows(network, range(known, wanted))
    for table in set(network.tables) if known < wanted else ():
        values = table(table.changed).detach()
        values[table.changed >= known] = table.matrix.detach()[:known].mean(dim=0, dtype=torch.float32)
        _set_rows(table, Rows(table.changed, values))


def attach_rows(network: Network, adapter: Adapter, unplaced: dict[str, Factors]) -> None:
    """Takes from `unplaced` any LoRA on the embedding or the head, which comes to a change of all their rows."""
    names = [network.table_names[0]], [network.table_names[1], "embed_out"]
    if unknown := (adapter.tables.keys() | adapter.rows.keys()) - {*names[0], *names[1]}:
        raise ModelError(f"{adapter.origin} replaces {min(unknown)}. Only the embedding and the head can be replaced.")
    needed = [
        *map(len, adapter.tables.values()),
        *(int(rows.tokens.max()) + 1 for rows in adapter.rows.values()),
    ]
    if adapter.tables and max(needed) > network.vocabulary:
        network.grow(max(needed))
    try:
        inputs, outputs = (
            _wanted_rows(table, network.vocabulary, adapter, aliases, unplaced)
            for table, aliases in zip(network.tables, names, strict=True)
        )
    except (RuntimeError, IndexError):
        raise ModelError(f"{adapter.origin} is for another model: its token rows do not fit this one's.") from None
    if network.tables[0] is network.tables[1]:
        if adapter.rows and not outputs:  # PEFT keeps these tied
            outputs = inputs
        if bool(inputs) != bool(outputs) or (inputs and outputs and not all(map(torch.equal, inputs, outputs))):
            network.untie()
    for table, rows in zip(network.tables, (inputs, outputs), strict=True):
        if rows:
            _set_rows(table, rows)


def extract_rows(network: Network, adapter: Adapter) -> None:
    tied = network.tables[0] is network.tables[1]
    for name, table in zip(network.table_names, network.tables, strict=True):
        if table.change is None:
            continue
        values = table(table.changed).detach().cpu()
        if len(values) == network.vocabulary:
            adapter.tables[name] = values
        elif not (tied and adapter.rows):
            adapter.rows[name] = Rows(table.changed.cpu(), values)


def _wanted_rows(
    table: TokenTable, vocabulary: int, adapter: Adapter, names: list[str], unplaced: dict[str, Factors]
) -> Rows | None:
    base = table.matrix.detach()[:vocabulary]
    name = next((name for name in names if name in adapter.tables | adapter.rows | unplaced), None)
    if name is None:
        return None
    if name not in adapter.tables and name not in unplaced:
        tokens, order = adapter.rows[name].tokens.sort()
        return Rows(tokens, adapter.rows[name].values[order].view_as(base[tokens]))
    values: Tensor = (base := base.cpu()).to(torch.float32, copy=True)
    if name in adapter.tables:
        values[: len(adapter.tables[name])] = adapter.tables[name]
    if name in adapter.rows:
        values[adapter.rows[name].tokens] = adapter.rows[name].values
    if factors := unplaced.pop(name, None):
        values[: len(factors.up)].addmm_(factors.up, factors.down, alpha=adapter.scale)
    differs = (values != base).any(dim=1)
    tokens = torch.arange(vocabulary) if 2 * differs.sum() > vocabulary else differs.nonzero().flatten()
    return Rows(tokens, values[tokens]) if len(tokens) else None


def _set_rows(table: TokenTable, rows: Rows) -> None:
    table.changed, values = (part.to(table.matrix.device) for part in rows)
    table.change = nn.Parameter(values - table.matrix.detach()[table.changed].float())
