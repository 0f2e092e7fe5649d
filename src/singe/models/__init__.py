"""Published architectures, which load and save the files of transformers and timm."""

from singe.models.bert import Bert, BertConfig
from singe.models.distilbert import DistilBert, DistilBertConfig
from singe.models.gpt2 import Gpt2, Gpt2Config
from singe.models.llama import Llama, LlamaConfig
from singe.models.loading import pretrained
from singe.models.resnet import ResNet, ResNetConfig, resnet18, resnet50
from singe.models.roberta import Roberta, RobertaConfig
from singe.models.vit import Vit, VitConfig

__all__ = [
    "Bert",
    "BertConfig",
    "DistilBert",
    "DistilBertConfig",
    "Gpt2",
    "Gpt2Config",
    "Llama",
    "LlamaConfig",
    "ResNet",
    "ResNetConfig",
    "Roberta",
    "RobertaConfig",
    "Vit",
    "VitConfig",
    "pretrained",
    "resnet18",
    "resnet50",
]
