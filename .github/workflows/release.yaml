# A tag vX.Y.Z publishes the image and the chart under the repository's owner, and a release with
# the plain-YAML install.
name: release
on:
  push:
    tags: ["v*"]
permissions:
  contents: write
  packages: write
jobs:
  release:
    runs-on: ubuntu-24.04
    env:
      GH_TOKEN: ${{ github.token }}
    steps:
      - uses: actions/checkout@v4
      - uses: azure/setup-helm@v4
        with: {version: v4.2.0}
      - name: Check that the tag is the crate's and the chart's version
        run: |
          version=${GITHUB_REF_NAME#v}
          grep -qxF "version = \"$version\"" Cargo.toml
          grep -qxF "version: $version" charts/pulse-operator/Chart.yaml
          grep -qxF "appVersion: \"$version\"" charts/pulse-operator/Chart.yaml
          echo "VERSION=$version" >>"$GITHUB_ENV"
          echo "OWNER=ghcr.io/${GITHUB_REPOSITORY_OWNER,,}" >>"$GITHUB_ENV"
      - name: Publish the image
        run: |
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
          docker build --tag "$OWNER/pulse-operator:$VERSION" .
          docker run --rm "$OWNER/pulse-operator:$VERSION" --version
          docker push "$OWNER/pulse-operator:$VERSION"
      - name: Publish the chart, with that image as its default
        run: |
          sed -i -e '/# Required. No image is published/d' \
            -e "s|^  repository: \"\"|  repository: $OWNER/pulse-operator|" charts/pulse-operator/values.yaml
          helm registry login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
          helm package charts/pulse-operator
          helm push "pulse-operator-$VERSION.tgz" "oci://$OWNER/charts"
      - name: Make the release
        run: |
          cat crds/*.yaml deploy/*.yaml | sed "s|REGISTRY/|$OWNER/|" >install.yaml
          gh release create "$GITHUB_REF_NAME" install.yaml "pulse-operator-$VERSION.tgz" --notes-file CHANGELOG.md
