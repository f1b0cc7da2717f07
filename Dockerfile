FROM python:3.11.17-slim-bookworm

WORKDIR /src
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY warmloop warmloop
RUN python -m pip install --no-cache-dir --constraint constraints.txt '.[mcp,otel]'

# Root owns the code, so a tool that runs as this user cannot change it.
RUN useradd --uid 10001 --create-home warmloop
USER 10001
WORKDIR /app
ENV PYTHONUNBUFFERED=1

ENTRYPOINT ["warmloop"]
CMD ["--help"]
