from fusedformer.models.families.bart import BART, WHISPER
from fusedformer.models.families.bert import BERT, ELECTRA, ROBERTA, XLM_ROBERTA
from fusedformer.models.families.distilbert import DISTILBERT
from fusedformer.models.families.gpt2 import GPT2
from fusedformer.models.families.mpnet import MPNET
from fusedformer.models.families.t5 import T5
from fusedformer.models.families.vit import VIT

FAMILIES = (BERT, ROBERTA, XLM_ROBERTA, DISTILBERT, MPNET, ELECTRA, VIT, GPT2, BART, T5, WHISPER)
BY_MODULE = {family.module: family for family in FAMILIES}
SUPPORTED = f"Hugging Face {', '.join(family.name for family in FAMILIES)}"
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
