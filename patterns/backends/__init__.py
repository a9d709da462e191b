"""Operations that export takes and some back end does not."""
