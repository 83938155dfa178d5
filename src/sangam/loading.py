"""What the front process holds of a model: its vocabulary, its cluster, and the limits that they set."""

from sangam.cluster.activity import Activity
from sangam.cluster.cluster import Cluster
from sangam.core.errors import ConfigError, RequestError
from sangam.core.settings import Settings
from sangam.fim import Filler
from sangam.models.checkpoint import open_checkpoint
from sangam.params import SamplingParams, in_terms_of_flags
from sangam.prepare.decoding import Limits, model_limits, resolve
from sangam.prepare.methods import ModelMethod
from sangam.prepare.prompts import PromptEncoder
from sangam.text.grammar import Grammars
from sangam.text.vocabulary import load_vocabulary, warn_of_adapter_templates
from sangam.validation.prompts import ReasoningEffort


class LoadedModel:
    """Making one fetches the model and reads its tokenizer, which blocks. It starts no worker."""

    def __init__(self, settings: Settings, effort: ReasoningEffort | None, activity: Activity) -> None:
        checkpoint = open_checkpoint(settings)
        vocabulary = load_vocabulary(checkpoint, settings.load_format != "dummy", settings.reasoning_parser)
        warn_of_adapter_templates(checkpoint)
        self._settings, self._model_limits, self.vocabulary = settings, model_limits(checkpoint), vocabulary
        self.cluster = Cluster(settings, checkpoint, vocabulary, activity)
        self.grammars = Grammars(lambda: vocabulary)
        self.grammars.prepare()
        self.encoder = PromptEncoder(vocabulary, effort)
        self.method = ModelMethod.of(checkpoint)
        self.filler = Filler(vocabulary, self.encoder)

    def usable_limits(self, defaults: SamplingParams, max_default_gen_length: int | None) -> Limits:
        """The limits as they stand. Raises if a request with the server's `defaults` would break them."""
        limits = Limits(
            max_length=self.cluster.required.max_length,
            max_default_gen_length=max_default_gen_length,
            stop_ids=self.vocabulary.stop_ids,
            token_limit=self.vocabulary.token_limit,
            guided_length=self.cluster.required.guided_length,
            prefix_caching=self._settings.enable_prefix_caching,
            model=self._settings.model,
            adapters=tuple(self._settings.adapters),
            samplers=self.cluster.required.samplers,
            **self._model_limits,
        )
        try:
            resolve(defaults, 1, limits)
        except RequestError as error:
            if error.code != "context_length_exceeded":
                raise ConfigError(in_terms_of_flags(error)) from None
            raise ConfigError(
                f"the default canvas leaves no room for a prompt within {limits.max_length} tokens: lower "
                "--gen-length or --block-length, or raise --max-model-len or --kv-cache-tokens"
            ) from None
        return limits
