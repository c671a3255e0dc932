# Unbuilt: this file has never been run through a container engine. docs/reference/service.md has the commands.
FROM python:3.12-slim
COPY pyproject.toml README.md /microcrew/
COPY src /microcrew/src
RUN pip install --no-cache-dir "/microcrew[serve]" && useradd --create-home crew && install -d -o crew /data
USER crew
WORKDIR /crew
ENV PORT=8080
EXPOSE 8080
VOLUME /data
ENTRYPOINT ["microcrew", "serve", "--host", "0.0.0.0", "--store", "/data/runs.db"]
CMD ["crew.yaml"]
