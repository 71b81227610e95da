"""The one sampler, behind every answer that detalign generates."""
