"""Operations whose lowering passes a back end's limit on rank."""
