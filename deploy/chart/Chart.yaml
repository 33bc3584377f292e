apiVersion: v2
name: moeserve
description: An inference server for FP8 and NVFP4 mixture-of-experts models
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0" # for preStop's sleep
