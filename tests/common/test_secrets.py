from detalign.common.secrets import MASK, redact, redact_text


def test_credentials_are_masked_and_settings_that_only_sound_alike_are_not():
    given = {
        "hub_token": "a-long-credential",
        "data": {"secrets": {"LOGIN": "another-credential"}},
        "variables": ["WANDB_API_KEY=third-credential", "MODE=fast"],
        "url": "https://user:pass@example.com/x",
        "special_tokens": ["<end>"],
        "eos_token": "</s>",
    }
    assert redact(given) == given | {
        "hub_token": MASK,
        "data": {"secrets": {"LOGIN": MASK}},
        "variables": [f"WANDB_API_KEY={MASK}", "MODE=fast"],
        "url": f"https://{MASK}@example.com/x",
    }
    assert redact_text("sent a-long-credential and third-credential") == f"sent {MASK} and {MASK}"


def test_a_credential_in_the_environment_is_masked(monkeypatch):
    monkeypatch.setenv("DET_USER_TOKEN", "v2.public.abcdefgh")
    assert redact_text("401 for v2.public.abcdefgh") == f"401 for {MASK}"


def test_a_credential_inside_another_setting_s_value_is_masked():
    assert redact("--export=ALL,A=1,HF_TOKEN=abcdefgh12345678") == f"--export=ALL,A=1,HF_TOKEN={MASK}"
