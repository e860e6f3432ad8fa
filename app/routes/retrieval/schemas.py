"""The requests and replies of /v1/embeddings and /rerank."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field

from app.routes.fields import Count, Items, Length, Nested, Whole, example, limited, text_as
from runner import PoolingParams


class PoolingFields(Nested):
    """`PoolingParams` checks the ranges. Null means absent."""

    model: str | None = Field(None, description="The loaded model's name, or empty.")
    prompt_name: str | None = Field(None, description="One of the model's own prompts, such as query.")
    instruction: str | None = Field(None, description="A prompt's text, in place of that.")
    truncate_prompt_tokens: Whole | None = Field(
        None, description="Cut each input to this many tokens; -1 for as many as fit. Absent: a 400."
    )
    truncation_side: Literal["left", "right"] | None = None
    use_activation: bool = Field(True, description="False: an unnormalised embedding, or a score's logit.")
    cache_salt: Annotated[str, Field(max_length=1024)] | None = None

    def pooling_params(self, **own: Any) -> PoolingParams:
        return PoolingParams(
            prompt_name=self.prompt_name,
            instruction=self.instruction,
            truncate_prompt_tokens=self.truncate_prompt_tokens,
            truncation_side=self.truncation_side,
            use_activation=self.use_activation,
            **own,
        )


def _as_inputs(value: Any) -> Any:
    is_one_list_of_ids = isinstance(value, list) and bool(value) and isinstance(value[0], int)
    return [value] if isinstance(value, str) or is_one_list_of_ids else value


class EmbeddingRequest(PoolingFields):
    model_config = example({"input": ["The sky is blue.", "Grass is green."]})

    # The library checks each item, and names the one at fault.
    input: Annotated[
        list[Any],
        limited("max_inputs"),
        BeforeValidator(_as_inputs, json_schema_input_type=str | list[str] | list[int] | list[list[int]]),
    ]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Length | None = Field(None, description="Keep the first ones, and then normalise.")
    embed_dtype: Literal["float32"] = "float32"

    def params(self) -> PoolingParams:
        return self.pooling_params(dimensions=self.dimensions)


class Embedding(BaseModel):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str = Field(description="As base64: little-endian float32.")


class PoolingUsage(BaseModel):
    prompt_tokens: int
    total_tokens: int


class EmbeddingList(BaseModel):
    object: Literal["list"]
    model: str
    data: list[Embedding]
    usage: PoolingUsage


class RerankDocument(BaseModel):
    text: str


def _as_text(document: Any) -> Any:
    """Cohere's and Jina's clients may send an object."""
    return document.get("text") if isinstance(document, dict) else document


DocumentText = Annotated[str, BeforeValidator(_as_text, json_schema_input_type=str | RerankDocument)]


class RerankRequest(PoolingFields):
    model_config = example({"query": "What colour is grass?", "documents": ["It is late.", "It is green."]})

    query: str
    documents: Annotated[Items[DocumentText], limited("max_inputs"), text_as(str, DocumentText)]
    top_n: Count = Field(0, description="Only this many of the best; 0 for all.")
    max_tokens_per_query: Count = Field(0, description="Cut the query to this many tokens; 0 for no limit.")
    max_tokens_per_doc: Count = Field(0, description="Likewise, each document.")

    def params(self) -> PoolingParams:
        return self.pooling_params(
            max_tokens_per_query=self.max_tokens_per_query or None,
            max_tokens_per_doc=self.max_tokens_per_doc or None,
        )


class RerankResult(BaseModel):
    index: int
    document: RerankDocument
    relevance_score: float


class RerankResponse(BaseModel):
    id: str
    model: str
    usage: PoolingUsage
    results: list[RerankResult] = Field(description="Best first.")
