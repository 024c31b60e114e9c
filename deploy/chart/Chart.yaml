apiVersion: v2
name: feedline
description: A Feedline coordinator and a pool of workers
version: 0.2.0
kubeVersion: ">=1.27.0-0"
