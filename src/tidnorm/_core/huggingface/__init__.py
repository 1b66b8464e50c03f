"""All that the verbs know of Hugging Face models. Nothing here imports transformers until it builds one."""
