"""Dry runs share a process, and none may change the next."""

import strategy_lab as lab
from strategy_lab import apart

LLAMA = lab.LLAMA | {"hidden_size": 256, "intermediate_size": 1024}


@apart
def test_an_earlier_models_embeddings_do_not_change_8_bit_state():
    from autofit.predict.dry_run import dry_run
    from autofit.predict.replay import predict
    from autofit.programs.base import program_of

    def allocated_bytes(model):
        plan = lab.plan(model, budget := lab.card("4090"), optimizer="adamw-8bit")
        trace = dry_run(program_of(plan.workload), plan.setup, budget)
        return predict(trace, plan.setup, budget).figures.phases["save"].allocated_bytes

    alone = allocated_bytes(LLAMA)
    # Its second weight is an embedding too, which keeps 32-bit state.
    allocated_bytes({"model_type": "gpt2", "n_layer": 1, "n_embd": 64, "n_head": 2, "vocab_size": 64})
    assert allocated_bytes(LLAMA) == alone
