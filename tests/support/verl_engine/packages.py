"""verl, a megatron-core that it can import, what else it needs, and a tiny model's sizes."""

from tests.support.megatron_core import releases

MEGATRON = "0.19.2"  # verl 0.9.1 imports a module that 0.20 has dropped.
NEEDS = """
attrs==26.1.0 cachetools==8.0.5 charset-normalizer==3.5.3 codetiming==1.4.0 fastapi==0.170.4
importlib-metadata==10.2.0 jsonschema==4.26.0 jsonschema-specifications==2025.9.1 msgpack==1.2.4
opentelemetry-api==1.46.2 orjson==3.13.0 protobuf==7.37.1 pyvers==0.2.3 ray==2.61.0
referencing==0.37.0 requests==2.34.2 rpds-py==2026.9.1 starlette==1.11.2 tensordict==0.10.0
torchdata==0.11.0 urllib3==2.8.1 uvicorn==0.58.0 zipp==4.1.2
msgspec==0.23.0 pyzmq==27.3.0 TransferQueue==0.1.11
"""
VOCABULARY = 64
MODEL = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 4, "dtype": "float32"}
MODEL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": VOCABULARY}


def folders():
    wheels = releases.wheel("verl", "0.9.1"), releases.wheel("megatron-core", MEGATRON)
    return [*wheels, releases.small_packages(), releases.packages("verl", *NEEDS.split())]
