"""The line that imports a model through PyTorch, for one that `pretrained` cannot build."""

import json
import re

from singe.models.base import Settings
from singe.models.families import classes_of
from singe.models.sources import Folder

_SAME_SUFFIX = (
    "AudioClassification|CTC|CausalLM|DepthEstimation|ImageClassification|MaskedLM|MultipleChoice|"
    "ObjectDetection|QuestionAnswering|SemanticSegmentation|SequenceClassification|"
    "TokenClassification"
)


def from_torch_line(
    folder: Folder, revision: str | None, settings: Settings, task: str | None
) -> str:
    """Empty if the config is neither transformers' nor timm's."""
    name = folder.name
    if isinstance(settings.get("architecture"), str):
        place = "local-dir" if type(folder) is Folder else "hf-hub"
        model = f"{place}:{name}{f'@{revision}' if revision else ''}"
        call = f"timm.create_model({_quoted(model)}, pretrained=True)"
    elif isinstance(settings.get("model_type"), str):
        pinned = f", revision={_quoted(revision)}" if revision else ""
        call = f"AutoModel{_auto_suffix(settings, task)}.from_pretrained({_quoted(name)}{pinned})"
    else:
        return ""
    return f"\nWith PyTorch installed, import it instead:\n  model = singe.from_torch({call})"


def _auto_suffix(settings: Settings, task: str | None) -> str:
    stored = "".join(classes_of(settings)[:1])
    found = re.search(f"For({_SAME_SUFFIX})$", stored)
    if task == "tag":
        return "ForTokenClassification"
    if task == "classify" and not stored.endswith(("ImageClassification", "AudioClassification")):
        takes_images = "vocab_size" not in settings and "num_channels" in settings
        return "ForImageClassification" if takes_images else "ForSequenceClassification"
    if found:
        return found[0]
    if stored.endswith("LMHeadModel"):
        return "ForCausalLM"
    if stored.endswith("ForConditionalGeneration") and settings.get("is_encoder_decoder"):
        return "ForSpeechSeq2Seq" if "num_mel_bins" in settings else "ForSeq2SeqLM"
    return ""


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
