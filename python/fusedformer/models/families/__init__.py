from fusedformer.models.families.albert import ALBERT
from fusedformer.models.families.bart import BART, M2M100, MARIAN, MBART, TROCR, WHISPER
from fusedformer.models.families.bert import BERT, CAMEMBERT, ELECTRA, ROBERTA, XLM_ROBERTA
from fusedformer.models.families.clip import CLIP, SIGLIP
from fusedformer.models.families.deberta import DEBERTA
from fusedformer.models.families.dinov2 import DINOV2
from fusedformer.models.families.distilbert import DISTILBERT
from fusedformer.models.families.gpt2 import GPT2
from fusedformer.models.families.llama import GEMMA3, LLAMA, MISTRAL, QWEN2, QWEN3
from fusedformer.models.families.modernbert import MODERNBERT
from fusedformer.models.families.mpnet import MPNET
from fusedformer.models.families.nomic_bert import GTE, NOMIC_BERT
from fusedformer.models.families.t5 import MT5, T5
from fusedformer.models.families.vit import VIT
from fusedformer.models.families.wav2vec2 import WAV2VEC2

FAMILIES = (
    *(BERT, ROBERTA, XLM_ROBERTA, CAMEMBERT, DISTILBERT, MPNET, ELECTRA, ALBERT, DEBERTA),
    *(MODERNBERT, NOMIC_BERT, GTE),
    *(GPT2, LLAMA, MISTRAL, QWEN2, QWEN3, GEMMA3),
    *(BART, MARIAN, MBART, M2M100, T5, MT5, TROCR),
    *(VIT, CLIP, SIGLIP, DINOV2, WHISPER, WAV2VEC2),
)
BY_MODULE = {family.module: family for family in FAMILIES}
OLDEST_TRANSFORMERS = "5.17"

# Every parameter of the forwards that are replaced. One more means unfamiliar code.
KNOWN_PARAMETERS = frozenset(
    {
        "self",
        "hidden_states",
        "input",
        "input_tensor",
        "attention_mask",
        "mask",
        "position_bias",
        "encoder_hidden_states",
        "key_value_states",
        "encoder_attention_mask",
        "encoder_decoder_position_bias",
        "past_key_values",
        "cache",
        "use_cache",
        "output_attentions",
        "output_hidden_states",
        "return_dict",
        "kwargs",
    }
)
