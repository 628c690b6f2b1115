"""What other servers call their fields, and which of those cannot be obeyed here."""

from typing import Any

# Fields of other servers that would change the answer, each with the values at which it would not.
UNSUPPORTED: dict[str, list[Any]] = {
    "audio": [],
    "best_of": [1],
    "chat_template": [],
    "function_call": ["none", "auto"],
    "functions": [[]],
    "logits_processors": [[]],
    "lora_path": [],
    "modalities": [["text"]],
    "prompt_embeds": [],
    "stop_regex": [[]],
    "structural_tag": [],
    "suffix": [""],
    "truncation_side": ["left"],
    "use_beam_search": [False],
    "web_search_options": [],
    "guided_whitespace_pattern": [],
    "custom_logit_processor": [],
    "banned_strings": [[]],
    "banned_tokens": [[], ""],
    "lora": [[]],
    **{name: [{}] for name in ("extra_body", "nvext", "options", "sampling_params")},  # settings, one level too deep
    **{name: [1] for name in ("typical_p", "typ_p", "tfs", "tfs_z", "num_beams", "guidance_scale", "cfg_scale")},
    **{name: [0] for name in ("mirostat", "mirostat_mode", "dry_multiplier", "xtc_probability", "dynatemp_range")},
    **{name: [0] for name in ("top_a", "smoothing_factor", "no_repeat_ngram_size", "n_probs")},
    "top_n_sigma": [0, -1],
}
# Other servers' names for our fields. Ours wins if a request has both.
SYNONYMS = {
    "max_new_tokens": "max_tokens",
    "max_output_tokens": "max_tokens",
    "n_predict": "max_tokens",
    "min_new_tokens": "min_tokens",
    "no_stop_trim": "include_stop_str_in_output",
    "random_seed": "seed",
    "sampling_seed": "seed",
    "repeat_penalty": "repetition_penalty",
    "stop_sequences": "stop",
}
CONSTRAINT_SYNONYMS = {
    "json_schema": "guided_json",
    "format": "guided_json",
    "regex": "guided_regex",
    "regex_pattern": "guided_regex",
    "ebnf": "guided_grammar",
    "grammar": "guided_grammar",
    "grammar_string": "guided_grammar",
    "output_format": "response_format",
    "guided_decoding": "structured_outputs",
}
