from fusedformer.models.bert import BERT

FAMILIES = (BERT,)
