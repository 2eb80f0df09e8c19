"""Where a soft prompt starts from."""

import torch

from homespun.errors import SettingsError
from homespun.formats.adapter import Adapter
from homespun.model.network import Network
from homespun.settings import TrainSettings
from homespun.text.tokenizer import Tokenizer

DEFAULT_ROWS = 20


def starting_tokens(settings: TrainSettings, tokenizer: Tokenizer) -> list[int]:
    """One for each row. A given text is repeated or cut to --soft-tokens, if that is given too."""
    given = list(settings.soft_ids) or tokenizer.encode(settings.soft_text or "", opening=False)
    rows = settings.soft_tokens or len(given) or DEFAULT_ROWS
    if not given:
        special = tokenizer.backend.get_added_tokens_decoder()
        order = torch.randperm(len(tokenizer), generator=torch.Generator().manual_seed(settings.seed))
        given = [token for token in order.tolist() if token not in special]
    elif max(given) >= len(tokenizer):
        raise SettingsError(f"--soft-ids holds {max(given)}, but the tokenizer has {len(tokenizer):,} tokens.")
    return [given[row % len(given)] for row in range(rows)]


@torch.no_grad()
def new_soft_prompt(network: Network, tokenizer: Tokenizer, settings: TrainSettings) -> Adapter:
    rows = network.embed(torch.tensor(starting_tokens(settings, tokenizer)))
    if settings.soft_init == "random":
        rows = torch.randn(rows.shape, generator=torch.Generator().manual_seed(settings.seed)) * embedding_size(network)
    return Adapter(soft_prompt=rows)


@torch.no_grad()
def embedding_size(network: Network) -> float:
    """The root mean square of embedded tokens, which differs a hundredfold between models."""
    return network.embed(torch.linspace(0, network.vocabulary - 1, 1024).long()).square().mean().sqrt().item()
