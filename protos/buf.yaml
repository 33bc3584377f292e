version: v2
lint:
  use:
    - STANDARD
  except:
    # The service's name is `Inference`, not `InferenceService`.
    - SERVICE_SUFFIX
    # Generate and GenerateStream take the same request, so a client can build it once.
    - RPC_REQUEST_RESPONSE_UNIQUE
    - RPC_REQUEST_STANDARD_NAME
breaking:
  use:
    - FILE
