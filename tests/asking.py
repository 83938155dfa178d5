"""Asks through the official client, and checks every reply against its types, which it does not do itself."""

import inspect
import warnings

import openai


class Asker:
    """Fields that OpenAI lacks go in `extra_body`. A stream comes back as a list."""

    def __init__(self, server):
        self.client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0)
        self.model = self.client.models.list().data[0].id

    def chat(self, messages, **fields):
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        return self._create(self.client.chat.completions.create, messages=messages, **fields)

    def complete(self, prompt, **fields):
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            return self._create(self.client.completions.create, prompt=prompt, **fields)

    def say(self, messages, **fields):
        return self.chat(messages, **fields).choices[0].message.content

    def _create(self, create, **fields):
        known = inspect.signature(create).parameters
        extra = {name: fields.pop(name) for name in list(fields) if name not in known}
        response = create(model=self.model, **fields, extra_body=extra)
        return list(map(_checked, response)) if fields.get("stream") else _checked(response)


def _checked(response):
    fields = response.to_dict(warnings=False)
    if response.object == "text_completion":  # OpenAI sends a null here too, which its type forgets
        fields["choices"] = [c | {"finish_reason": c["finish_reason"] or "stop"} for c in fields["choices"]]
    type(response).model_validate(fields, strict=True)
    return response


def pieces(chunks):
    return [choice for chunk in chunks for choice in chunk.choices]
