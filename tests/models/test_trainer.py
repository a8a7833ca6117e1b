"""transformers' Trainer trains a model that was compiled in place, whole or through peft's LoRA."""

import copy

import pytest
import torch

from tests.comparing import same

transformers = pytest.importorskip("transformers")
pytest.importorskip("accelerate")
pytestmark = pytest.mark.slow


@pytest.mark.parametrize("adapts", [False, True], ids=["every weight", "LoRA"])
def test_the_trainer_follows_eager_and_settles(kernel_target, adapts, tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
    reference = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=64, use_cache=False, **sizes))
    if adapts:
        peft = pytest.importorskip("peft")
        reference = peft.get_peft_model(reference, peft.LoraConfig(r=4, task_type="CAUSAL_LM"))
    model, untrained = copy.deepcopy(reference), copy.deepcopy(reference)
    model.compile(backend="fxpasses", options=kernel_target.options())
    data, counts = [{"input_ids": ids, "labels": ids} for ids in torch.randint(64, (24, 8))], []

    class Counting(transformers.TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            counts.append([kernel_target.count(name) for name in ("captures", "uncaptured_runs")])

    def train(model, callbacks):
        arguments = transformers.TrainingArguments(
            tmp_path,
            max_steps=12,
            per_device_train_batch_size=2,
            learning_rate=1e-3,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            use_cpu=kernel_target.device == "cpu",
        )
        trainer = transformers.Trainer(model, arguments, train_dataset=data, callbacks=callbacks)
        trainer.train()
        return torch.tensor([entry["loss"] for entry in trainer.state.log_history if "loss" in entry])

    same(train(model, [Counting()]), train(reference, []), "the losses", rtol=1e-3)
    assert model.state_dict().keys() == reference.state_dict().keys()
    same(list(model.parameters()), list(reference.parameters()), "the weights", atol=1e-3)
    assert any(not torch.equal(a.cpu(), b) for a, b in zip(model.parameters(), untrained.parameters()))
    assert counts[-1] == counts[7], counts
    kernel_target.assert_replayed()
