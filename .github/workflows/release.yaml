name: Release
on:
  push:
    tags: ["v*"]
permissions:
  contents: write
  packages: write
jobs:
  publish:
    runs-on: ubuntu-24.04
    env:
      GH_TOKEN: ${{ github.token }}
    steps:
      - uses: actions/checkout@v5
      - uses: docker/setup-buildx-action@v3
      - uses: azure/setup-helm@v4
      - name: Name what is published
        run: |
          version=${GITHUB_REF_NAME#v}
          grep -qxF "appVersion: $version" deploy/chart/Chart.yaml || { echo "the chart is not at version $version" >&2; exit 1; }
          { echo "VERSION=$version"; echo "IMAGE=ghcr.io/${GITHUB_REPOSITORY,,}"; } >> "$GITHUB_ENV"
      - name: Image
        run: |
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<< "$GH_TOKEN"
          docker buildx build --platform linux/amd64,linux/arm64 --file deploy/Dockerfile --tag "$IMAGE:$VERSION" --push .
      - name: Chart and manifests
        run: |
          sed -i "s|repository: localhost/tailport|repository: $IMAGE|" deploy/chart/values.yaml
          helm package deploy/chart
          helm registry login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<< "$GH_TOKEN"
          helm push "tailport-$VERSION.tgz" "oci://$IMAGE/charts"
          deploy/render > tailport.yaml
          gh release create "$GITHUB_REF_NAME" --generate-notes "tailport-$VERSION.tgz" tailport.yaml crds/*.yaml
