"""The languages that a multilingual Whisper or translation model is prompted with, in training and after it."""

from typing import Any, NamedTuple

from autofit.configs.documents import read_document
from autofit.data.table import listed
from autofit.errors import BadInput
from autofit.setup import Workload
from autofit.source import optional_file

# OpenAI's own test, for a checkpoint whose generation config does not say. The English ones have 51,864 tokens.
_MULTILINGUAL_VOCABULARY = 51_865


class Prompt(NamedTuple):
    # Whisper's code for it. None where nothing says which is spoken.
    language: str | None
    # "transcribe", unless the model was saved to translate.
    task: str


def prompt_of(workload: Workload, config: Any) -> Prompt | None:
    """From --language, or else from what was saved with the model. None for a model that takes no such prompt."""
    if workload.task != "speech-seq2seq":
        return None
    generation = _saved(workload.model, "generation_config.json", workload.revision)
    if not generation.get("is_multilingual", config.vocab_size >= _MULTILINGUAL_VOCABULARY):
        if workload.language and _code(workload.language) != "en":
            raise BadInput(
                f"--language {workload.language} needs a multilingual model, and {workload.model} knows only "
                "English; give one such as openai/whisper-small"
            )
        return None
    saved = [
        _saved(workload.tokenizer, "tokenizer_config.json", workload.tokenizer_revision)
        if workload.tokenizer
        else {},
        _saved(workload.adapter, "tokenizer_config.json") if workload.adapter else {},
        _saved(workload.model, "tokenizer_config.json", workload.revision),
        generation,
    ]
    language, task = (next((file[key] for file in saved if file.get(key)), None) for key in Prompt._fields)
    language = workload.language or language
    code = _code(str(language)) if language else None
    if code and "lang_to_id" in generation and f"<|{code}|>" not in generation["lang_to_id"]:
        raise BadInput(
            f"--language {language} is not among those of {workload.model}; choose a newer Whisper"
        )
    return Prompt(code, task or "transcribe")


def prompt_tokenizer(processor: Any, workload: Workload, config: Any) -> None:
    """Have targets start with the tokens that `generate` starts from."""
    if workload.task == "seq2seq":
        _set_pair(processor, workload)
    prompt = prompt_of(workload, config)
    if prompt is None:
        return
    if prompt.language is None:
        raise BadInput(
            f"{workload.model} is multilingual, and its tokenizer names no language; "
            "pass the one that is spoken, as in --language de"
        )
    processor.tokenizer.set_prefix_tokens(language=prompt.language, task=prompt.task)


def prompt_model(model: Any, processor: Any, workload: Workload) -> None:
    """Have the model, and what is saved of it, generate in the language that it trains on."""
    if workload.task == "seq2seq" and workload.language and processor is not None:
        _set_pair(processor, workload)
        first, *_, last = processor(text_target="a")["input_ids"]
        if last == processor.eos_token_id:
            model.generation_config.forced_bos_token_id = first
        else:  # The first mBART has the language last, and starts from it.
            model.generation_config.decoder_start_token_id = last
    prompt = prompt_of(workload, model.config)
    if prompt is not None and prompt.language is not None and hasattr(model.generation_config, "lang_to_id"):
        model.generation_config.language, model.generation_config.task = prompt


def _set_pair(tokenizer: Any, workload: Workload) -> None:
    """NLLB, mBART and M2M100 mark both texts with their language. Unasked, they would mark both as English."""
    if not hasattr(tokenizer, "tgt_lang"):
        if workload.language:
            raise BadInput(f"the tokenizer of {workload.model} marks no languages; leave out --language")
        return
    if workload.language is None and tokenizer.tgt_lang:
        return
    codes = getattr(tokenizer, "lang_code_to_id", None) or tokenizer.extra_special_tokens
    known = {str(code).lower(): str(code) for code in codes}
    pair = [known.get(name.strip().lower()) for name in (workload.language or "").split(",")]
    if len(pair) != 2 or None in pair:
        raise BadInput(
            f"{workload.model} is multilingual, and needs the languages of the source and the target; "
            f"pass --language SOURCE,TARGET with two of its codes ({listed(list(known.values()))})"
        )
    tokenizer.src_lang, tokenizer.tgt_lang = pair


def _saved(source: str, name: str, revision: str | None = None) -> dict[str, Any]:
    file = optional_file(source, name, revision)
    return read_document(file, "the model's") if file else {}


def _code(language: str) -> str:
    from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

    name = language.strip("<|> ").lower()
    code = str(TO_LANGUAGE_CODE.get(name, name))
    if code not in LANGUAGES:
        raise BadInput(
            f"--language {language} is not one of Whisper's; give a code or a name, as in de or german"
        )
    return code
