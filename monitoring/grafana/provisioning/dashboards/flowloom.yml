apiVersion: 1
providers:
  - name: Flowloom
    type: file
    options:
      path: $GF_PATHS_PROVISIONING/../dashboards
